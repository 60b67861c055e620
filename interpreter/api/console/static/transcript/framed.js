// The page's side of a sandboxed frame. The frame has no origin, and is sent nothing but its output.

import { h } from "../shared/dom.js";

const MAX_HEIGHT = 640;
const RETRY_MS = 15_000;
const NEAR = { rootMargin: "800px", scrollMargin: "800px" };
const WHITE = "rgb(255, 255, 255)";
const FRAME = new URL("../frame/index.html", import.meta.url);
let plotly;

function plotlyLibrary(api) {
  plotly ??= api.request("GET", "console/plotly.js").then((response) => response.blob());
  plotly.catch(() => (plotly = null));
  return plotly;
}

async function message(api, kind, content) {
  if (kind === "markdown")
    return { kind: "html", content: (await api.post("console/markdown", { text: content })).html };
  return { kind, content, library: kind === "plotly" ? await plotlyLibrary(api) : null };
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
  element = h("div.framed", { ontransitionend: () => this.#sendScheme() });

  constructor(api, onFailure) {
    this.#api = api;
    this.#onFailure = onFailure;
    // Even an empty frame costs milliseconds, so it is put in only when it comes near the view.
    const watcher = new IntersectionObserver((changes) => {
      if (!changes.at(-1).isIntersecting) return;
      watcher.disconnect();
      this.element.append(this.#frame);
    }, NEAR);
    watcher.observe(this.element);
  }

  show(kind, content) {
    this.#waiting = this.#shown = [kind, content];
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
    this.show(...this.#shown);
  }

  /** No event tells of a change in `color-scheme`, so the style sheet makes the frame's colour follow it. */
  #sendScheme() {
    this.#port?.postMessage({ scheme: getComputedStyle(this.element).color === WHITE ? "dark" : "light" });
  }

  /** One at a time, and of those that come meanwhile only the last. */
  async #send() {
    if (!this.#port || this.#isBusy) return;
    this.#isBusy = true;
    while (this.#waiting) {
      const [kind, content] = this.#waiting;
      this.#waiting = null;
      await message(this.#api, kind, content).then(
        (ready) => this.#port.postMessage(ready),
        (error) => this.#onFailure(error.message),
      );
    }
    this.#isBusy = false;
  }

  #hear({ height, link, failure }) {
    clearTimeout(this.#retry);
    if (height >= 0) this.element.style.height = `${Math.min(height, MAX_HEIGHT)}px`;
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
