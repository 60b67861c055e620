// The box to run code.

import { fill, h } from "../shared/dom.js";
import { action } from "./dialogs.js";

export function composer({ api }, view, transcript) {
  const draftKey = `cellblock-draft ${view.session.id}`;
  const sent = [];
  let recalled = 0;
  const option = (name) => h("option", { selected: name === "python" }, name);
  const language = h("select", { "aria-label": "Language" }, option("python"));
  const code = h("textarea", {
    "aria-label": "Code",
    placeholder: "Code to run in this session",
    spellcheck: "false",
    autocapitalize: "off",
    onkeydown,
    oninput: () => show(code.value),
  });
  const run = action("Run", send, ".primary");

  function show(text) {
    if (code.value !== text) code.value = text;
    code.rows = Math.min(Math.max(text.split("\n").length, 2), 14);
    sessionStorage.setItem(draftKey, text);
  }

  /** The code stays in the box until the server has it. */
  async function send() {
    const text = code.value;
    if (!text.trim()) return;
    const request = { code: text, language: language.value, allow_input: true, wait: false };
    transcript.expect(await api.post(`${view.route}/executions`, request));
    recalled = sent.push(text);
    if (code.value.startsWith(text)) show(code.value.slice(text.length));
  }

  function onkeydown(event) {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const before = code.value.slice(0, code.selectionStart);
    const isAtEdge = !(step < 0 ? before : code.value.slice(code.selectionEnd)).includes("\n");
    if (event.isComposing) return;
    if (event.key === "Enter" && (event.shiftKey || event.ctrlKey || event.metaKey)) run.click();
    else if (event.key === "Enter") {
      const line = before.split("\n").at(-1);
      // The only way to edit that keeps the browser's undo.
      document.execCommand(
        "insertText",
        false,
        `\n${line.match(/^\s*/)[0]}${line.endsWith(":") ? "    " : ""}`,
      );
    } else if (step && isAtEdge && code.value === (sent[recalled] ?? "")) {
      recalled = Math.min(Math.max(recalled + step, 0), sent.length);
      show(sent[recalled] ?? "");
    } else return;
    event.preventDefault();
  }

  api.get("v1/images").then(({ items }) => {
    const image = items.find(({ name }) => name === view.session.image);
    if (image) fill(language, image.languages.map(option));
  }, console.warn);
  show(sessionStorage.getItem(draftKey) ?? "");
  const hint = h("small.grow", {}, "Shift+Enter runs it. ↑ recalls.");
  const element = h("div.composer", {}, code, h("div.row", {}, language, hint, run));
  return { element, focus: () => code.focus() };
}
