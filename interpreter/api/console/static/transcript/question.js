// What a cell asks with `input()`, and the field for the answer.

import { h } from "../shared/dom.js";

export class Question {
  #field;
  #focusedBefore;

  constructor({ prompt, password }, onAnswer) {
    this.#field = h("input.needs-run", {
      type: password ? "password" : "text",
      autocomplete: "off",
      onfocus: ({ relatedTarget }) => (this.#focusedBefore ??= relatedTarget),
    });
    const onsubmit = (event) => {
      event.preventDefault();
      onAnswer(this.#field.value);
    };
    // The prompt is the code's, and could pose as the console's.
    const label = h("label", {}, h("small", {}, "The code asks"), h("samp", {}, prompt), this.#field);
    this.element = h("form.question", { onsubmit }, label, h("button.needs-run", {}, "Answer"));
  }

  /** Takes the focus, unless someone is typing elsewhere: that would be sent as the answer. */
  offerFocus() {
    const isTyping = [document, this.element.getRootNode()].some((root) =>
      root.activeElement?.value?.trim?.(),
    );
    const event = new CustomEvent("cellblock-prompt", { composed: true, cancelable: true });
    if (!isTyping && this.element.dispatchEvent(event)) this.#field.focus();
  }

  /** Gives the focus back to where it came from. */
  remove() {
    if (this.element.contains(this.element.getRootNode().activeElement)) this.#focusedBefore?.focus();
    this.element.remove();
  }
}
