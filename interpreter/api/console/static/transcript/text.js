// Text of any length. Only its first and last lines are in the page until more are asked for.

import { button, fill, h, saveBlob } from "../shared/dom.js";
import { count } from "../shared/words.js";
import { Terminal } from "./terminal.js";

const HEAD = 20;
const TAIL = 30;
const MORE = 1000;

// In plain, short lines: long and colourful ones cost the browser more.
const weight = (line) => 1 + Math.floor(line.length / 200) + Math.floor(line.spans.length / 20);

function reach(lines, from, to, budget) {
  const step = Math.sign(to - from);
  let index = from;
  for (; index !== to && budget > 0; index += step) budget -= weight(lines[step > 0 ? index : index - 1]);
  return index;
}

function draw(pre, lines) {
  const nodes = document.createDocumentFragment();
  let plain = "";
  for (const line of lines) {
    for (const { text, style } of line.spans) {
      if (style) {
        const span = h("span", {}, text);
        span.style.cssText = style;
        nodes.append(plain, span);
      }
      plain = style ? "" : plain + text;
    }
    if (!line.wraps) plain += "\n";
  }
  fill(pre, nodes, plain);
}

export class TextView {
  #terminal = new Terminal();
  #head = h("pre");
  #tail = h("pre");
  #hidden = h("span");
  #more = button("Show more", () => this.#showMore(), ".link");
  #fold = h(
    "div.fold",
    {},
    this.#hidden,
    this.#more,
    button("Save as text", () => this.#save(), ".link"),
  );
  #budget = HEAD;
  #isStale = true;

  constructor(kind, text = "") {
    this.kind = kind;
    this.element = h("div.text", { "data-kind": kind }, this.#head, this.#fold, this.#tail);
    this.write(text);
  }

  write(text) {
    this.#terminal.write(text);
    this.#isStale = true;
  }

  paint() {
    if (!this.#isStale) return;
    this.#isStale = false;
    const { lines, dropped, gapAt } = this.#terminal;
    const end = lines.at(-1).length ? lines.length : lines.length - 1;
    const headEnd = reach(lines, 0, dropped ? gapAt : end, this.#budget);
    const isShort = reach(lines, end, headEnd, 2 * TAIL) === headEnd;
    const tailStart = isShort ? end : reach(lines, end, headEnd, TAIL);
    draw(this.#head, lines.slice(0, isShort ? end : headEnd));
    draw(this.#tail, lines.slice(tailStart, end));
    this.#fold.hidden = isShort;
    this.#more.hidden = dropped > 0 && headEnd === gapAt;
    this.#hidden.textContent = isShort ? "" : count(tailStart - headEnd + dropped, "more line");
  }

  #showMore() {
    this.#budget += MORE;
    this.#isStale = true;
    this.paint();
  }

  #save() {
    saveBlob(new Blob([String(this.#terminal)], { type: "text/plain" }), "output.txt");
  }
}
