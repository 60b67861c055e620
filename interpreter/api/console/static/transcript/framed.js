// The page's side of a sandboxed frame. The frame has no origin, and is sent nothing but its output.

import { fetchOrThrow } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";

const MAX_HEIGHT = 1600;
const RETRY_MS = 15_000;
const NEAR = { rootMargin: "800px", scrollMargin: "800px" };
const WHITE = "rgb(255, 255, 255)";
const FRAME = new URL("../frame/index.html", import.meta.url);
const MATHJAX = ["bokeh/bokeh.min.js", "bokeh/bokeh-mathjax.min.js"];
const LIBRARIES = {
  plotly: ["plotly.js"],
  vega: ["vega.js"],
  bokeh: [...MATHJAX, "bokeh/bokeh-widgets.min.js", "bokeh/bokeh-tables.min.js"],
  folium: ["leaflet/leaflet.css", "leaflet/leaflet.js"],
  latex: MATHJAX,
};
const fetched = new Map();

/** Fetched here, once: a frame that has no origin shares no cache with the others. */
function library(name) {
  if (!fetched.has(name)) {
    fetched.set(
      name,
      fetchOrThrow(`console/${name}`).then((response) => response.blob()),
    );
    fetched.get(name).catch(() => fetched.delete(name));
  }
  return fetched.get(name);
}

async function message(api, kind, source) {
  const content = kind === "markdown" ? (await api.post("console/markdown", { text: source })).html : source;
  const names = kind === "markdown" && content.includes('class="math ') ? MATHJAX : (LIBRARIES[kind] ?? []);
  return { kind, content, libraries: await Promise.all(names.map(library)) };
}

export class Framed {
  #api;
  #onFailure;
  #port;
  #waiting;
  #isBusy = false;
  #retry;
  #shown;
  #frame = h("iframe", {
    sandbox: "allow-scripts",
    title: "Output",
    src: FRAME,
    onload: () => this.#connect(),
  });
  #box = h("div.framed", { ontransitionend: () => this.#sendScheme() });
  #remark = h("p.remark");
  element = h("div", {}, this.#box, this.#remark);

  /** A frame draws outputs of one kind, as it is locked once it has that kind's libraries. */
  constructor(api, kind, onFailure) {
    this.kind = this.#box.dataset.kind = kind;
    this.#api = api;
    this.#onFailure = onFailure;
    // Even an empty frame costs milliseconds, so it is put in only when it comes near the view.
    const watcher = new IntersectionObserver((changes) => {
      if (!changes.at(-1).isIntersecting) return;
      watcher.disconnect();
      this.#box.append(this.#frame);
    }, NEAR);
    watcher.observe(this.element);
  }

  show(content) {
    this.#waiting = this.#shown = { content };
    this.#send();
  }

  #connect() {
    const { port1, port2 } = new MessageChannel();
    this.#port?.close();
    this.#port = port1;
    port1.onmessage = ({ data }) => this.#hear(data);
    this.#frame.contentWindow.postMessage(null, "*", [port2]);
    // It loads an error page if the server is away.
    clearTimeout(this.#retry);
    this.#retry = setTimeout(() => (this.#frame.src = FRAME), RETRY_MS);
    this.#sendScheme();
    this.show(this.#shown.content);
  }

  /** No event tells of a change in `color-scheme`, so the style sheet makes the frame's colour follow it. */
  #sendScheme() {
    this.#port?.postMessage({ scheme: getComputedStyle(this.#box).color === WHITE ? "dark" : "light" });
  }

  /** One at a time, and of those that come meanwhile only the last. */
  async #send() {
    if (!this.#port || this.#isBusy) return;
    this.#isBusy = true;
    while (this.#waiting) {
      const { content } = this.#waiting;
      this.#waiting = null;
      await message(this.#api, this.kind, content).then(
        (ready) => this.#port.postMessage(ready),
        (error) => this.#onFailure(explain(error)),
      );
    }
    this.#isBusy = false;
  }

  #hear({ height, link, remark, failure }) {
    clearTimeout(this.#retry);
    if (height >= 0) this.#box.style.height = `${Math.min(height, MAX_HEIGHT)}px`;
    if (remark !== undefined) this.#remark.textContent = String(remark).slice(0, 300);
    if (failure) this.#onFailure(String(failure).slice(0, 300));
    if (link) offerLink(link);
  }
}

/** A link could carry data out of a sandbox that has no network, so the user sees where it leads. */
function offerLink(link) {
  const url = URL.canParse(link) && new URL(link);
  if (
    ["http:", "https:"].includes(url.protocol) &&
    confirm(`Open this link, which the code made?\n\n${url}`)
  ) {
    open(url, "_blank", "noopener,noreferrer");
  }
}
