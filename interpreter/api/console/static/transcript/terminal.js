// Enough of a terminal for colours and progress bars. Text goes in, in any pieces, and lines of spans come out.

import { css, restyle } from "./ansi.js";

const COLUMNS = 2000;
const KEPT_AT_EACH_END = 100_000;
const CONTROL =
  /\x1b\[([0-?]{0,64})[ -/]{0,2}([@-~])|\x1b\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|\x1b[(-+][0-~]|[\0-\x08\n-\x1f\x7f]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}[ -/]{0,2}|\][^\x07\x1b\n]{0,2048}\x1b?|[(-+])?$/y;

class Line {
  spans = [];
  length = 0;
  /** It was cut at COLUMNS, and goes on in the next. */
  wraps = false;

  #append(text, style) {
    if (!text) return;
    if (this.spans.at(-1)?.style === style) this.spans.at(-1).text += text;
    else this.spans.push({ text, style });
    this.length += text.length;
  }

  /** Removes all from this column on, and gives it. */
  cut(column) {
    const rest = [];
    while (this.length > column) {
      const { text, style } = this.spans.pop();
      this.length -= text.length;
      const kept = Math.max(column - this.length, 0);
      rest.push({ text: text.slice(kept), style });
      this.#append(text.slice(0, kept), style);
    }
    return rest.reverse();
  }

  put(column, text, style) {
    const rest = this.cut(column);
    this.#append(" ".repeat(column - this.length), "");
    this.#append(text, style);
    let covered = text.length;
    for (const span of rest) {
      this.#append(span.text.slice(covered), span.style);
      covered = Math.max(covered - span.text.length, 0);
    }
  }
}

export class Terminal {
  lines = [new Line()];
  /** How many lines are no longer kept. They were at `gapAt`. */
  dropped = 0;
  gapAt = KEPT_AT_EACH_END;
  #row = 0;
  #column = 0;
  #pen = {};
  #style = "";
  #unfinished = "";

  write(piece) {
    const text = this.#unfinished + piece;
    let done = 0;
    this.#unfinished = "";
    for (const { 0: control, 1: parameters, 2: command, index } of text.matchAll(CONTROL)) {
      this.#print(text.slice(done, index));
      done = index + control.length;
      UNFINISHED.lastIndex = index;
      if (control === "\x1b" && UNFINISHED.test(text)) {
        this.#unfinished = text.slice(index);
        return;
      }
      this.#obey(command ?? control, parameters);
    }
    this.#print(text.slice(done));
  }

  #print(text) {
    for (let start = 0; start < text.length;) {
      if (this.#column >= COLUMNS) {
        this.lines[this.#row].wraps = true;
        this.#newLine();
      }
      let end = Math.min(start + COLUMNS - this.#column, text.length);
      if (text.codePointAt(end - 1) > 0xffff) end++;
      this.lines[this.#row].put(this.#column, text.slice(start, end), this.#style);
      this.#column += end - start;
      start = end;
    }
  }

  #newLine() {
    this.#column = 0;
    if (++this.#row === this.lines.length) this.lines.push(new Line());
    if (this.#row >= 2.5 * KEPT_AT_EACH_END) {
      const excess = this.lines.splice(this.gapAt, KEPT_AT_EACH_END / 2).length;
      this.#row -= excess;
      this.dropped += excess;
    }
  }

  #obey(command, parameters) {
    if (command === "\n") return this.#newLine();
    const line = this.lines[this.#row];
    const number = parseInt(parameters) || 0;
    const steps = Math.max(number, 1);
    if (command === "\r") this.#column = 0;
    else if (command === "\b" || command === "D") this.#column = Math.max(this.#column - steps, 0);
    else if (command === "G") this.#column = Math.min(steps - 1, COLUMNS);
    else if (command === "A") this.#row = Math.max(this.#row - steps, 0);
    else if (command === "B") this.#row = Math.min(this.#row + steps, this.lines.length - 1);
    else if (command === "K" && number !== 1) line.cut(number ? 0 : this.#column);
    else if (command === "m") this.#style = css((this.#pen = restyle(this.#pen, parameters)));
  }

  toString() {
    const texts = this.lines.map(
      (line) => line.spans.map((span) => span.text).join("") + (line.wraps ? "" : "\n"),
    );
    if (this.dropped) texts.splice(this.gapAt, 0, `[... ${this.dropped} lines left out ...]\n`);
    return texts.join("").slice(0, -1);
  }
}
