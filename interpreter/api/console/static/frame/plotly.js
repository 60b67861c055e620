// Draws a Plotly figure.

import { create, output } from "./document.js";
import { disarmLinks } from "./inert.js";

const HEIGHT = 420;

const isMap = ({ type }) =>
  /geo|map(box)?$|^choropleth/.test(type) && type !== "heatmap" && type !== "treemap";

export async function draw({ data, layout: { width, ...layout } = {}, frames }) {
  if (!Array.isArray(data)) throw new Error("This is not a Plotly figure.");
  if (data.some(isMap))
    throw new Error("A map needs outlines or tiles from the network, which outputs cannot reach.");
  const plot = create("div", { className: "on-white" });
  plot.style.height = `${Number(layout.height) || HEIGHT}px`;
  // A figure that asks for more width than there is gets what there is.
  plot.style.maxWidth = Number(width) ? `${Number(width)}px` : "";
  for (const old of output.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  output.replaceChildren(plot);
  // Its texts can have links, and it draws them anew as the pointer moves.
  new MutationObserver(() => disarmLinks(plot)).observe(plot, { childList: true, subtree: true });
  const config = { displaylogo: false, modeBarButtonsToRemove: ["toImage", "sendChartToCloud"] };
  await Plotly.newPlot(plot, { data, layout: { ...layout, autosize: true }, frames, config });
  new ResizeObserver(() => plot.offsetWidth && Plotly.relayout(plot, { autosize: true })).observe(plot);
}
