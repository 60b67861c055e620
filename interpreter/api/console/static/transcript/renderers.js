// Chooses the renderer for a rich output, by its MIME types.
//
// An output's own scripts never run. Where a library's script only carries data, that data is drawn instead.

const BOKEH = "application/vnd.bokehjs_exec.v0+json";
const BOKEH_LOADER = "application/vnd.bokehjs_load.v0+json";
const SNIFFED_CHARS = 10_000;
// The best first. The kind `nothing` is for outputs that only prepare a notebook's page.
const BY_TYPE = [
  [/^application\/vnd\.plotly\.v1\+json$/, "plotly"],
  [/^application\/vnd\.vega(lite)?\.v\d+[+.]json$/, "vega"],
  [/^text\/html$/, "html"],
  [/^text\/markdown$/, "markdown"],
  [/^text\/latex$/, "latex"],
  [/^image\/svg\+xml$/, "svg"],
];
const BY_START_OF_HTML = [
  [/^\s*<style>\s*#altair-viz-/, "vega"],
  [/^<div[^<]{0,200}<div[^<]{0,200}<span[^<]{0,200}Trusted to load map/, "folium"],
  [/^\s*<link[^<]{0,300}<script language="javascript">\s*function isInternetExplorer/, "animation"],
  [/^\s*<div id="[\w-]+" data-root-id="\w+"[^<]{0,200}<\/div>\s*$/, "nothing"],
  [/^\s*<style>\s*\.bk-notebook-logo[^]*Loading BokehJS/, "nothing"],
];

/** Returns the renderer's `{kind, content}`, or null for an output that is only a picture or text. */
export function chooseRenderer(data) {
  if (BOKEH_LOADER in data) return { kind: "nothing" };
  if (BOKEH in data) return { kind: "bokeh", content: data["application/javascript"] ?? "" };
  for (const [pattern, kind] of BY_TYPE) {
    const content = data[Object.keys(data).find((type) => pattern.test(type))];
    if (content === undefined) continue;
    const start = kind === "html" ? content.slice(0, SNIFFED_CHARS) : "";
    return { kind: BY_START_OF_HTML.find(([mark]) => mark.test(start))?.[1] ?? kind, content };
  }
  return null;
}
