// Draws a Bokeh figure, from the document that its script would have passed to BokehJS.

import { create, output } from "./document.js";
import { lock } from "./lock.js";

const ARGUMENTS = /^\s*const docs_json = (.*);\n\s*const render_items = (.*);$/m;
const NEEDS_SCRIPT =
  "The figure has JavaScript callbacks, links or models of its own, which are not run here.";
const NEEDS_NETWORK =
  "The figure gets its data from the network or a Bokeh server, which outputs cannot reach.";

export async function draw(script) {
  // Only with these can the markup in its tooltips and widgets be kept harmless.
  if (!window.trustedTypes) throw new Error("This browser is too old to draw a Bokeh figure safely.");
  lock();
  const found = script.match(ARGUMENTS);
  if (!found) throw new Error(NEEDS_NETWORK);
  let remark;
  const check = (key, value) => {
    const model = value?.type === "object" ? String(value.name) : "";
    if (/CustomJS|OpenURL/.test(model) || (key === "defs" && value.length)) throw new Error(NEEDS_SCRIPT);
    if (/(Ajax|ServerSent)DataSource/.test(model)) throw new Error(NEEDS_NETWORK);
    if (/TileSource|GMap/.test(model)) remark = "Drawn without its base map, which is on the network.";
    // WebGL's shaders are made by running strings as code.
    return key === "output_backend" && value === "webgl" ? "canvas" : value;
  };
  const [doc] = Object.values(JSON.parse(found[1], check));
  const paper = create("div", { className: "on-white chart" });
  output.replaceChildren(paper);
  const [root] = JSON.parse(found[2])[0].root_ids;
  await Bokeh.embed.embed_item({ doc, root_id: root }, paper).catch((error) => {
    throw new Error(
      `The server's Bokeh ${Bokeh.version} could not draw this figure of ${doc.version}: ${error.message}`,
    );
  });
  return remark;
}
