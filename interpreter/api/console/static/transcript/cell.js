// One execution or command: its code, its outputs, what it waits for, and how it ended.

import { path } from "../shared/api.js";
import { codeBlock, commandLine } from "../shared/code.js";
import { button, copyText, fill, h, onChange } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { badge, fileChanges } from "../shared/marks.js";
import { clock, duration, tone, usage } from "../shared/words.js";
import { Outputs } from "./outputs.js";
import { Question } from "./question.js";

const COPIED_MS = 1500;

export class Cell {
  element = h("article.cell");
  /** It was sent from this page, so its prompt may take the focus. */
  isOwn = false;
  #api;
  #route;
  #job = { status: "queued" };
  /** Its code, with the language and options that it was sent with. A command has no kernel. */
  source;
  #hasAskedForSource = false;
  #prompt;
  #approvals = new Map();
  #functionCalls = new Set();
  #header = h("header");
  #code = h("div");
  #question;
  #footer = h("footer");
  #refusal = h("p.note.bad", { role: "alert", hidden: true });

  constructor(api, sessionId, event) {
    const isCommand = "command_id" in event;
    this.id = event.command_id ?? event.execution_id;
    this.#api = api;
    this.#route = path`v1/sessions/${sessionId}/${isCommand ? "commands" : "executions"}/${this.id}`;
    this.#job.time = event.time;
    this.outputs = new Outputs(api);
    fill(this.element, this.#header, this.#code, this.outputs.element, this.#footer, this.#refusal);
  }

  get hasEnded() {
    return "usage" in this.#job;
  }

  describe({ code, language, kernel_id, argv, dry_run, rollback_on_error }) {
    this.source = argv
      ? { code: commandLine(argv), language: "command" }
      : { code, language, kernel_id, dry_run, rollback_on_error };
  }

  take(event) {
    this.#refusal.hidden = true;
    switch (event.type.replace("command_", "")) {
      case "started":
        this.describe(event);
        this.#job = { status: "running", time: event.time };
        break;
      case "output":
        if (this.#job.status === "queued") this.#job.status = "running";
        if (event.output) this.outputs.add(event.output, event.display_id);
        else this.outputs.write(event.stream, event.text);
        break;
      case "clear_output":
        this.outputs.clear(event.wait);
        break;
      case "input_request":
        this.#prompt = event;
        break;
      case "input_reply":
        this.outputs.write("stdout", `${this.#prompt?.prompt ?? ""}${event.value ?? "••••••"}\n`);
        this.#prompt = null;
        break;
      case "function_call":
        this.#functionCalls.add(event.id);
        break;
      case "function_result":
        this.#functionCalls.delete(event.id);
        break;
      case "approval_requested":
        this.#approvals.set(event.approval.id, event.approval);
        break;
      case "approval_settled":
        this.#approvals.delete(event.approval.id);
        break;
      case "finished":
        this.#job = { ...event, time: this.#job.time };
        this.#prompt = null;
        this.#approvals.clear();
        this.#functionCalls.clear();
    }
  }

  get status() {
    if (this.#approvals.size) return "awaiting_approval";
    if (this.#prompt) return "waiting_for_input";
    return this.#functionCalls.size ? "waiting_for_function" : this.#job.status;
  }

  paint() {
    if (!this.source && !this.#hasAskedForSource) this.#fetchSource();
    this.element.dataset.status = this.status;
    this.element.dataset.tone = tone(this.status);
    this.#drawHeader([this.status, this.source?.language, this.#job.time]);
    if (this.source && !this.#code.firstChild)
      fill(this.#code, codeBlock(this.source.code, this.source.language));
    this.outputs.paint();
    this.#drawQuestion(this.#prompt);
    this.#focusQuestion(this.isOwn && this.#prompt);
    this.#drawFooter([this.hasEnded, this.source?.dry_run, ...this.#approvals.keys()]);
  }

  /** One that was held or refused has no `started` event, and another's may lie before the part that is shown. */
  async #fetchSource() {
    this.#hasAskedForSource = true;
    await this.#api.get(this.#route).then((job) => this.describe(job), this.#showRefusal);
    this.paint();
  }

  #showRefusal = (error) => (fill(this.#refusal, explain(error)).hidden = false);

  async #post(action, body) {
    this.#refusal.hidden = true;
    await this.#api.post(`${this.#route}/${action}`, body).catch(this.#showRefusal);
  }

  #copy({ target }) {
    target.textContent = copyText(this.source.code) ? "Copied" : "Not copied";
    setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
  }

  /** The page that holds the transcript has the box, and so does the editing and the running. */
  #askPage(label, type) {
    const ask = ({ detail: clicks }) => {
      // By the second of a double click, another cell may be under the pointer.
      if (clicks < 2)
        this.element.dispatchEvent(new CustomEvent(type, { composed: true, detail: this.source }));
    };
    return button(label, ask, ".link.needs-run.needs-box");
  }

  #drawHeader = onChange(() => {
    const { cause, time, exit_code, rolled_back } = this.#job;
    const { code, language, kernel_id, dry_run } = this.source ?? {};
    const facts = [language, exit_code && `exit code ${exit_code}`];
    const isRepeatable = Boolean(code && kernel_id);
    fill(
      this.#header,
      badge(this.status, cause),
      dry_run && badge("dry_run"),
      rolled_back && badge("rolled_back"),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      h("span.grow"),
      this.#job.usage?.wall_ms > 0 &&
        h("span", { title: usage(this.#job.usage) }, duration(this.#job.usage.wall_ms)),
      h("time", { datetime: time }, clock(time)),
      // In this order, a click on Stop that comes too late only copies.
      isRepeatable && this.hasEnded && this.#askPage("Run again", "cellblock-run"),
      isRepeatable && this.#askPage("Edit", "cellblock-edit"),
      Boolean(code) && button("Copy", (event) => this.#copy(event), ".link"),
      !this.hasEnded && button("Stop", () => this.#post("cancel"), ".link.needs-run"),
    );
  });

  #drawQuestion = onChange((prompt) => {
    this.#question?.remove();
    this.#question = prompt && new Question(prompt, (value) => this.#post("input", { value, wait: false }));
    if (prompt) this.#footer.before(this.#question.element);
  });

  /** Separate from drawing, as a prompt may come before the reply that says whose cell this is. */
  #focusQuestion = onChange((prompt) => {
    if (prompt) queueMicrotask(() => this.#question?.offerFocus());
  });

  #drawFooter = onChange(() => {
    const { notes = [], files = [], cause, state_lost } = this.#job;
    const held = ({ reason, request }) => `${request ?? "It"} waits for an approver: ${reason}`;
    fill(
      this.#footer,
      Array.from(this.#approvals.values(), (approval) => h("p.note.waiting", {}, held(approval))),
      notes.length > 0 && h(cause || state_lost ? "p.note.bad" : "p.note", {}, notes.join(" ")),
      fileChanges(files, { isDryRun: this.source?.dry_run }),
    );
  });
}
