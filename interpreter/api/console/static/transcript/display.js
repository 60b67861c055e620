// One rich output, shown by the best of its MIME types.

import { h, reconcile } from "../shared/dom.js";
import { Framed } from "./framed.js";
import { TextView } from "./text.js";

const MAX_MARKUP_CHARS = 5_000_000;
const PLOTLY = "application/vnd.plotly.v1+json";
const FRAMED = {
  [PLOTLY]: "plotly",
  "text/html": "html",
  "text/markdown": "markdown",
  "image/svg+xml": "svg",
};
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const WIDGET = "application/vnd.jupyter.widget-view+json";

const remark = (text) => h("p.remark", {}, text);

function asText({ data }) {
  const json = "application/json" in data && JSON.stringify(data["application/json"], null, 2);
  const markdown = data["text/markdown"];
  const view = new TextView(
    "result",
    json || (markdown ?? data["text/plain"] ?? `[${Object.keys(data).join(", ")}]`),
  );
  view.paint();
  return view.element;
}

function asPicture({ data, metadata }, type) {
  const width = Number(metadata?.[type]?.width) || null;
  const alt = (data["text/plain"] ?? "A picture").slice(0, 300);
  return h("img", { src: `data:${type};base64,${data[type]}`, alt, width });
}

export class DisplayView {
  element = h("div.display");
  #api;
  #output;
  #framed;
  #isStale;

  constructor(api) {
    this.#api = api;
  }

  show(output) {
    this.#output = output;
    this.#isStale = true;
  }

  paint() {
    if (this.#isStale) reconcile(this.element, this.#parts(Object.keys(FRAMED)));
    this.#isStale = false;
  }

  #parts(framedTypes, why) {
    const { data } = this.#output;
    const markup = framedTypes.find((type) => type in data);
    if (data[markup]?.length > MAX_MARKUP_CHARS) return this.#parts([], "It is too large to be formatted.");
    if (markup) {
      this.#framed ??= new Framed(this.#api, (failure) => reconcile(this.element, this.#parts([], failure)));
      this.#framed.show(FRAMED[markup], data[markup]);
      return [this.#framed.element];
    }
    const picture = PICTURES.find((type) => type in data);
    if (picture) return [asPicture(this.#output, picture)];
    if (WIDGET in data) why = "A widget works only in a Jupyter client.";
    return why ? [asText(this.#output), remark(why)] : [asText(this.#output)];
  }
}
