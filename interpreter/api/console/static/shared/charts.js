// Small charts in SVG, in the page's own colours. Every label is a text node.

import { h } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
export const COLOURS = ["--ansi-4", "--ansi-2", "--ansi-3", "--ansi-5", "--ansi-6", "--quiet"];

function shape(tag, attributes, title) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (title) element.append(Object.assign(document.createElementNS(SVG, "title"), { textContent: title }));
  return element;
}

/** The shapes are drawn in a box of 100 by 100, which is stretched. The labels are outside it, and are not. */
function chart({ title, summary, top, ends }, shapes) {
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  plot.ariaLabel = `${title}: ${summary}`;
  plot.append(...shapes);
  return h(
    "figure.chart",
    {},
    h("figcaption.row", {}, h("span.grow", {}, title), h("strong", {}, summary)),
    h("small", {}, top),
    plot,
    h(
      "div.ends",
      {},
      ends.map((end) => h("small", {}, end)),
    ),
  );
}

/** `series` are `{name, values}`, stacked in the order of `COLOURS`. `labels` has one for each value. */
export function barChart({ title, summary, labels, series, format }) {
  const totals = labels.map((_, at) => series.reduce((sum, { values }) => sum + values[at], 0));
  const [most, step] = [Math.max(...totals) || 1, 100 / labels.length];
  const bars = labels.flatMap((label, at) => {
    let y = 100;
    return series.flatMap(({ name, values }, number) => {
      const height = (values[at] / most) * 100;
      const place = { x: (at + 0.12) * step, y: (y -= height), width: step * 0.76, height };
      const bar = shape("rect", place, `${label}, ${name}: ${format(values[at])}`);
      bar.style.fill = `var(${COLOURS[number]})`;
      return height ? [bar] : [];
    });
  });
  const top = format(Math.max(...totals));
  return chart({ title, summary, top, ends: [labels[0], labels.at(-1)] }, bars);
}

export function legend(names) {
  const item = (name, number) => {
    const swatch = h("i");
    swatch.style.background = `var(${COLOURS[number]})`;
    return h("li", {}, swatch, name);
  };
  return h("ul.legend", {}, names.map(item));
}

/** `runs` are lists of `[time, value]`, each drawn as one area. `marks` are `{time, tone, text}`, drawn below. */
export function timeChart({ title, summary, runs, marks = [], from, to, format, ends }) {
  const most = runs.flat().reduce((highest, [, value]) => Math.max(highest, value), 0);
  const x = (time) => ((time - from) / (to - from || 1)) * 100;
  const areas = runs.map((run) => {
    const points = run.map(([time, value]) => `${x(time)},${88 - (value / (most || 1)) * 88}`);
    return shape("polygon", {
      points: [`${x(run[0][0])},88`, ...points, `${x(run.at(-1)[0])},88`].join(" "),
    });
  });
  const ticks = marks.map(({ time, tone, text }) =>
    shape("line", { x1: x(time), x2: x(time), y1: 91, y2: 100, "data-tone": tone }, text),
  );
  return chart({ title, summary, top: format(most), ends }, [...areas, ...ticks]);
}
