// A cell's outputs. Taking one in is cheap; the page changes only in `paint`.

import { h, reconcile } from "../shared/dom.js";
import { count } from "../shared/words.js";
import { DisplayView } from "./display.js";
import { TextView } from "./text.js";

const KEPT_AT_EACH_END = 100;

export class Outputs {
  element = h("div.outputs");
  #api;
  #views = [];
  #dropped = 0;
  #gap = h("div.fold");
  #clearsOnNext = false;

  constructor(api) {
    this.#api = api;
  }

  clear(wait) {
    this.#clearsOnNext = wait;
    if (!wait) [this.#views, this.#dropped] = [[], 0];
  }

  add(output, displayId) {
    // An animation keeps its frame, which would otherwise load again for each step.
    const replaced = this.#clearsOnNext && this.#views.find((view) => view instanceof DisplayView);
    if (this.#clearsOnNext) this.clear(false);
    if (output.output_type === "stream") this.write(output.name, output.text);
    else if (output.output_type === "error") {
      this.#push(new TextView("error", output.traceback.join("\n") || `${output.ename}: ${output.evalue}`));
    } else {
      const view = Object.assign(replaced || new DisplayView(this.#api), { displayId });
      view.show(output);
      this.#push(view);
    }
  }

  write(stream, text) {
    if (this.#views.at(-1)?.kind === stream) this.#views.at(-1).write(text);
    else this.#push(new TextView(stream, text));
  }

  /** Whether any has this id. */
  update(output, displayId) {
    const views = this.#views.filter((view) => view.displayId === displayId);
    for (const view of views) view.show(output);
    return views.length > 0;
  }

  #push(view) {
    if (this.#views.push(view) > 2 * KEPT_AT_EACH_END) {
      this.#dropped += this.#views.splice(KEPT_AT_EACH_END, 1).length;
    }
  }

  paint() {
    for (const view of this.#views) view.paint();
    const elements = this.#views.map((view) => view.element);
    this.#gap.textContent = `${count(this.#dropped, "more output")}, in the event log`;
    if (this.#dropped) elements.splice(KEPT_AT_EACH_END, 0, this.#gap);
    reconcile(this.element, elements);
  }
}
