// One rich output, shown by the best of its MIME types.

import { h, reconcile } from "../shared/dom.js";
import { remark } from "../shared/marks.js";
import { animationPlayer } from "./animation.js";
import { Framed } from "./framed.js";
import { chooseRenderer } from "./renderers.js";
import { TextView } from "./text.js";

const MAX_MARKUP_CHARS = 5_000_000;
const MAX_TEXT_CHARS = { markdown: 50_000, latex: 50_000 };
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const TEXTS = ["application/json", "text/markdown", "text/latex", "text/plain"];
const WIDGET = "application/vnd.jupyter.widget-view+json";

const WIDGET_REMARK = "This is a widget as it began. It changes, and can be used, only in a Jupyter client.";

const isBlank = ({ data }) => Object.values(data).every((content) => content === "");

function asText({ data }) {
  const json = "application/json" in data && JSON.stringify(data["application/json"], null, 2);
  const source = data["text/markdown"] ?? data["text/latex"];
  const view = new TextView(
    "result",
    json || (source ?? data["text/plain"] ?? `[${Object.keys(data).join(", ")}]`),
  );
  view.paint();
  return view.element;
}

function asPicture({ data, metadata }, type) {
  const width = Number(metadata?.[type]?.width) || null;
  const alt = (data["text/plain"] ?? "A picture").slice(0, 300);
  return h("img", { src: `data:${type};base64,${data[type]}`, alt, width });
}

function asPictureOrText(output, why) {
  const picture = PICTURES.find((type) => type in output.data);
  const hasText = TEXTS.some((type) => type in output.data);
  return [
    picture ? asPicture(output, picture) : (hasText || !why) && asText(output),
    why && remark(why),
  ].filter(Boolean);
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
    if (this.#isStale) reconcile(this.element, this.#parts());
    this.#isStale = false;
  }

  #parts() {
    const output = this.#output;
    const { kind, content } = chooseRenderer(output.data) ?? {};
    if (kind === "nothing" || (!kind && isBlank(output))) return [];
    if (!kind) return asPictureOrText(output, WIDGET in output.data && WIDGET_REMARK);
    if (kind === "animation") {
      const player = animationPlayer(content);
      return player ? [player] : asPictureOrText(output, "Its pictures are not part of the output.");
    }
    if (content?.length > (MAX_TEXT_CHARS[kind] ?? MAX_MARKUP_CHARS))
      return asPictureOrText(output, "It is too large to be formatted.");
    if (this.#framed?.kind !== kind)
      this.#framed = new Framed(this.#api, kind, (why) => this.#fail(kind, why));
    this.#framed.show(content);
    return [this.#framed.element];
  }

  #fail(kind, why) {
    if (this.#framed?.kind !== kind) return;
    this.#framed = null;
    reconcile(this.element, asPictureOrText(this.#output, why));
  }
}
