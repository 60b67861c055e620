// Draws a Vega or Vega-Lite chart, such as Altair's.

import { create, output } from "./document.js";
import { lock } from "./lock.js";

const ALTAIR_ARGUMENTS = /\n {2}\}\)\((\{.*\})\);\s*<\/script>\s*$/;
let shown;

/** Altair's HTML ends with a call, whose first argument is the chart. */
function specIn(html) {
  const found = html.match(ALTAIR_ARGUMENTS);
  if (!found) throw new Error("The chart could not be found in Altair's HTML.");
  return JSON.parse(`[${found[1]}]`)[0];
}

export async function draw(content) {
  lock();
  // A chart's `usermeta` would override the options below.
  const { usermeta, ...spec } = typeof content === "string" ? specIn(content) : content;
  let wantedData = false;
  const refuse = () => Promise.reject(new Error("Outputs cannot reach the network."));
  const loader = {
    load: () => ((wantedData = true), refuse()),
    sanitize: async (href, { context }) => (context === "image" && /^data:/.test(href) ? { href } : refuse()),
  };
  const chart = create("div");
  const paper = create("div", { className: "on-white chart" });
  chart.style.width = spec.width === "container" ? "100%" : "";
  paper.append(chart);
  shown?.finalize();
  output.replaceChildren(paper);
  // With `ast`, expressions are interpreted instead of being compiled.
  shown = await vegaEmbed(chart, spec, { ast: true, actions: false, renderer: "svg", loader });
  if (wantedData)
    throw new Error("The chart's data is in a file or on the network. Give it a DataFrame instead.");
}
