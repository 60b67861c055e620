// One execution or command: its code, its outputs, what it waits for, and how it ended.

import { path } from "../shared/api.js";
import { codeBlock, commandLine } from "../shared/code.js";
import { button, fill, h, onChange } from "../shared/dom.js";
import { badge, fileChanges } from "../shared/marks.js";
import { clock, duration, tone, usage } from "../shared/words.js";
import { Outputs } from "./outputs.js";

export class Cell {
  element = h("article.cell");
  /** It was sent from this page, so its prompt may take the focus. */
  isOwn = false;
  #api;
  #route;
  #job = { status: "queued" };
  #source;
  #hasAskedForSource = false;
  #prompt;
  #approvals = new Map();
  #header = h("header");
  #code = h("div");
  #question = h("div");
  #footer = h("footer");
  #refusal = h("p.note.bad", { role: "alert", hidden: true });

  constructor(api, sessionId, event) {
    const isCommand = "command_id" in event;
    this.id = event.command_id ?? event.execution_id;
    this.#api = api;
    this.#route = path`v1/sessions/${sessionId}/${isCommand ? "commands" : "executions"}/${this.id}`;
    this.#job.time = event.time;
    this.outputs = new Outputs(api);
    fill(
      this.element,
      this.#header,
      this.#code,
      this.outputs.element,
      this.#question,
      this.#footer,
      this.#refusal,
    );
  }

  get hasEnded() {
    return "usage" in this.#job;
  }

  describe({ code, language, argv, dry_run }) {
    this.#source = argv ? { code: commandLine(argv), language: "command" } : { code, language, dry_run };
  }

  take(event) {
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
    }
  }

  get status() {
    return this.#approvals.size ? "awaiting_approval" : this.#prompt ? "waiting_for_input" : this.#job.status;
  }

  paint() {
    if (!this.#source && !this.#hasAskedForSource) this.#fetchSource();
    this.element.dataset.status = this.status;
    this.element.dataset.tone = tone(this.status);
    this.#drawHeader([this.status, this.#source?.language, this.#job.time]);
    if (this.#source && !this.#code.firstChild)
      fill(this.#code, codeBlock(this.#source.code, this.#source.language));
    this.outputs.paint();
    this.#drawQuestion(this.#prompt);
    this.#focusQuestion(this.isOwn && this.#prompt);
    this.#drawFooter([this.hasEnded, ...this.#approvals.keys()]);
  }

  /** One that was held or refused has no `started` event, and another's may lie before the part that is shown. */
  async #fetchSource() {
    this.#hasAskedForSource = true;
    this.describe(await this.#api.get(this.#route).catch((error) => ({ code: `# ${error.message}` })));
    this.paint();
  }

  async #post(action, body) {
    this.#refusal.hidden = true;
    await this.#api.post(`${this.#route}/${action}`, body).catch((error) => {
      fill(this.#refusal, error.message).hidden = false;
    });
  }

  #drawHeader = onChange(() => {
    const { cause, time, exit_code, rolled_back } = this.#job;
    const facts = [
      this.#source?.language,
      this.#source?.dry_run && "dry run",
      rolled_back && "rolled back",
      exit_code && `exit code ${exit_code}`,
    ];
    fill(
      this.#header,
      badge(this.status, cause),
      h("span", {}, facts.filter(Boolean).join(" · ")),
      h("span.grow"),
      this.#job.usage?.wall_ms > 0 &&
        h("span", { title: usage(this.#job.usage) }, duration(this.#job.usage.wall_ms)),
      h("time", { datetime: time }, clock(time)),
      !this.hasEnded && button("Stop", () => this.#post("cancel"), ".link"),
    );
  });

  #drawQuestion = onChange((prompt) => {
    if (!prompt) return fill(this.#question);
    const answer = h("input", { type: prompt.password ? "password" : "text", autocomplete: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#post("input", { value: answer.value, wait: false });
    };
    // The prompt is the code's, and could pose as the console's.
    const label = h("label", {}, h("small", {}, "The code asks"), h("samp", {}, prompt.prompt), answer);
    fill(this.#question, h("form.question", { onsubmit }, label, h("button", {}, "Answer")));
  });

  /** Separate from drawing, as a prompt may come before the reply that says whose cell this is. */
  #focusQuestion = onChange((prompt) => {
    if (prompt) queueMicrotask(() => this.#question.querySelector("input").focus());
  });

  #drawFooter = onChange(() => {
    const { notes = [], files = [], cause, state_lost } = this.#job;
    const held = ({ reason, request }) => `${request ?? "It"} waits for an approver: ${reason}`;
    fill(
      this.#footer,
      Array.from(this.#approvals.values(), (approval) => h("p.note.waiting", {}, held(approval))),
      notes.length > 0 && h(cause || state_lost ? "p.note.bad" : "p.note", {}, notes.join(" ")),
      fileChanges(files),
    );
  });
}
