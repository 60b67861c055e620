// Inside a sandboxed frame: shows what the page sends, and tells it the height and the links that are clicked.

import { disarmLinks, inertNodes } from "./inert.js";

const PLOT_HEIGHT = 420;
// An output's ids and names can hide the document's own members, so these are taken first.
const output = document.getElementById("output");
const create = document.createElement.bind(document);
const { head, documentElement: root } = document;
let port, plotlyLoaded;

function showHtml({ content: html }) {
  const { content, hadScripts } = inertNodes(html);
  output.replaceChildren(content);
  if (hadScripts && !output.innerText.trim() && !output.querySelector("img, svg")) {
    throw new Error("This output needs scripts or frames of its own, which are not run here.");
  }
}

function showSvg({ content }) {
  // As a picture it can neither run nor fetch. It needs the namespace, which people leave out.
  const namespace = '<svg xmlns="http://www.w3.org/2000/svg"';
  const svg = /<svg[^>]{0,4096}\sxmlns\s*=/.test(content) ? content : content.replace("<svg", namespace);
  const picture = Object.assign(create("img"), {
    src: `data:image/svg+xml,${encodeURIComponent(svg)}`,
    alt: "A drawing",
  });
  picture.dataset.isSvg = "";
  output.replaceChildren(picture);
}

async function showPlotly({ content: { data, layout, frames }, library }) {
  await (plotlyLoaded ??= new Promise((onload) => {
    head.append(Object.assign(create("script"), { src: URL.createObjectURL(library), onload }));
  }));
  if (
    data.some(
      ({ type }) => /geo|map(box)?$|^choropleth/.test(type) && type !== "heatmap" && type !== "treemap",
    )
  ) {
    throw new Error("A map needs outlines or tiles from the network, which outputs cannot reach.");
  }
  const plot = create("div");
  plot.style.height = `${Number(layout?.height) || PLOT_HEIGHT}px`;
  for (const old of output.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  output.replaceChildren(plot);
  // Its texts can have links, and it draws them anew as the pointer moves.
  new MutationObserver(() => disarmLinks(plot)).observe(plot, { childList: true, subtree: true });
  const config = { displaylogo: false, modeBarButtonsToRemove: ["toImage", "sendChartToCloud"] };
  await Plotly.newPlot(plot, { data, layout, frames, config });
  new ResizeObserver(() => plot.offsetWidth && Plotly.Plots.resize(plot)).observe(plot);
}

async function show({ data }) {
  if (data.scheme) return void (root.style.colorScheme = data.scheme);
  try {
    await { html: showHtml, svg: showSvg, plotly: showPlotly }[data.kind](data);
    reportHeight();
  } catch (error) {
    port.postMessage({ failure: error.message ?? "It could not be drawn." });
  }
}

const reportHeight = () => port.postMessage({ height: Math.ceil(output.getBoundingClientRect().height) });

function followLink(event) {
  const link = event.target.closest?.("a, area");
  if (!link || (event.type === "keydown" && event.key !== "Enter")) return;
  event.preventDefault();
  if (event.isTrusted) port.postMessage({ link: link.getAttribute("data-link") });
}

addEventListener("message", ({ source, ports }) => {
  if (source !== parent || port) return;
  [port] = ports;
  port.onmessage = show;
  port.postMessage({});
  new ResizeObserver(() => output.firstChild && reportHeight()).observe(output);
});
addEventListener("click", followLink, true);
addEventListener("keydown", followLink, true);
