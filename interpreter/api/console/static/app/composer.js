// The box to run code.

import { button, fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { ask } from "./dialogs.js";
import { Draft } from "./draft.js";
import { codeEditor } from "./editor.js";

const HINT = "Shift+Enter runs it, Tab completes and ↑ recalls. Esc, then Tab, leaves the box.";
const STILL_SENDING = "The last cell is still being sent, so this was not. Run it when that has gone.";
const RETRIED = "The server has it. If it had arrived before, it was not run again.";
const UNANSWERED = "It may have arrived. Run it again as it is: it will not run twice.";

export function composer({ api }, view, transcript) {
  const draft = new Draft(view.id);
  const label = h("span", { id: "editor-label", hidden: true }, "Code");
  const hint = h("small.grow.hint", { id: "editor-hint" }, HINT);
  const status = h("p.note", { role: "status", hidden: true });
  const option = (name) => h("option", { selected: name === draft.language }, name);
  const onchange = () => setLanguage(language.value);
  const language = h("select", { "aria-label": "Language", onchange }, option(draft.language));
  const onChange = () => draft.update({ text: editor.text });
  const editor = codeEditor(
    { label, hint, onChange, onRun: runBox, onRecall: recall, complete },
    view.signal,
  );
  let isSending = false;
  let stepsBack = 0;
  let recalled = "";

  function say(text, tone = "") {
    fill(status, text).hidden = !text;
    status.className = `note ${tone}`;
  }

  function setLanguage(name) {
    language.value = editor.language = name;
    draft.update({ language: name });
  }

  /** Sends a cell. Returns its execution, or nothing if it was not sent or got no answer. */
  async function send(source) {
    if (isSending) return say(STILL_SENDING, "waiting");
    const request = { ...source, allow_input: true, wait: false };
    const isRetry = draft.isUnanswered(request);
    isSending = true;
    say(view.session.state === "hibernated" && "Waking the session…");
    try {
      const execution = await api.post(`${view.route}/executions`, request, {
        "Idempotency-Key": draft.keyFor(request),
      });
      draft.update({ unanswered: null });
      if (status.textContent === STILL_SENDING)
        say("The last cell has been sent. Nothing was sent after it.");
      else say(isRetry && RETRIED);
      return execution;
    } catch (error) {
      const mayHaveArrived = error.code === "unreachable";
      if (!mayHaveArrived && !isRetry) draft.update({ unanswered: null });
      say(`${explain(error)} ${mayHaveArrived ? UNANSWERED : ""}`, "bad");
    } finally {
      isSending = false;
    }
  }

  /** Runs what is in the box, which stays there until the server has it. */
  async function runBox() {
    const code = editor.text;
    const execution = code.trim() && (await send({ code, language: language.value }));
    if (!execution || view.signal.aborted) return;
    if (editor.text.startsWith(code)) editor.text = editor.text.slice(code.length).replace(/^\n+/, "");
    [stepsBack, recalled] = [0, ""];
    transcript.expect(execution);
  }

  async function runAgain({ detail: source }) {
    const execution = await send(source);
    if (execution) transcript.expect(execution);
  }

  async function edit({ detail: source }) {
    const question = { title: "Replace what is in the box?", verb: "Replace", submit: () => true };
    if (![recalled, source.code].includes(editor.text) && editor.text.trim() && !(await ask(question)))
      return;
    editor.text = source.code;
    recalled = editor.text;
    setLanguage(source.language);
    say(source.dry_run && "That cell was a dry run. From the box, it runs for real.", "waiting");
    editor.focus();
  }

  /** Steps through the transcript's cells in the chosen language, unless there is typing to lose. */
  function recall(step) {
    if (editor.text && editor.text !== recalled) return false;
    const cells = transcript.sources.filter(
      (source) => source.language === language.value && !source.dry_run,
    );
    stepsBack = Math.min(Math.max((editor.text ? stepsBack : 0) - step, 0), cells.length);
    editor.text = cells[cells.length - stepsBack]?.code ?? "";
    recalled = editor.text;
    return true;
  }

  async function complete(code) {
    try {
      const found = await api.post(`${view.route}/completions`, { code, language: language.value });
      say(!found.matches.length && "The kernel has no completions for that.");
      return found;
    } catch (error) {
      say(explain(error));
      return { matches: [] };
    }
  }

  api.get("v1/images").then(({ items }) => {
    const image = items.find(({ name }) => name === view.session.image);
    if (image) fill(language, image.languages.map(option));
  }, console.warn);
  editor.text = draft.text;
  setLanguage(draft.language);
  transcript.toggleAttribute("editable", true);
  transcript.addEventListener("cellblock-edit", edit);
  transcript.addEventListener("cellblock-run", runAgain);
  transcript.addEventListener("cellblock-prompt", (event) => editor.text && event.preventDefault());
  const tools = h("div.row", {}, language, hint, button("Run", runBox, ".primary"));
  return { element: h("div.composer", {}, label, editor.element, status, tools), focus: editor.focus };
}
