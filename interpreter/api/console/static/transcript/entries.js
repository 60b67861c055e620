// Sorts a session's events into cells and notices, in the order in which they began.

import { h, reconcile } from "../shared/dom.js";
import { bytes, clock, count, spoken } from "../shared/words.js";
import { Cell } from "./cell.js";
import { Outputs } from "./outputs.js";

const CHANGES = {
  started: "The session started.",
  kernel_restarted: "The kernel was restarted. Variables are gone; files are intact.",
  hibernated: "Hibernated.",
  resumed: "Resumed.",
  updated: "The session's limits or metadata were changed.",
};

function noticeText(event) {
  if (event.type === "gap")
    return `The log's quota or retention has removed ${count(event.missing, "event")}.`;
  if (event.type === "dropped") return `Output was dropped: ${spoken(event.reason)}, ${bytes(event.bytes)}.`;
  if (event.approval) return `${event.approval.request ?? "Approval"}: ${event.approval.status}.`;
  if (event.type !== "session") return null;
  if (event.change === "closed") return `The session has ended: ${spoken(event.close_reason)}.`;
  return event.note ?? CHANGES[event.change] ?? spoken(event.change);
}

function notice(text, { time, note }) {
  const element = h(
    note ? "p.note.bad" : "p.notice",
    {},
    text,
    " ",
    h("time", { datetime: time }, clock(time)),
  );
  return { element, paint() {} };
}

function background(api) {
  const outputs = new Outputs(api);
  const element = h("article.cell", {}, h("header", {}, "From the background"), outputs.element);
  return { element, outputs, isBackground: true, paint: () => outputs.paint() };
}

export class Entries {
  element = h("div.entries");
  hasDroppedSome = false;
  #begun = new Set();
  /** Queued and held cells, which come last. */
  #waiting = new Set();
  #last;
  #cells = new Map();
  #changed = new Set();

  constructor(api, sessionId, most) {
    Object.assign(this, { api, sessionId, most });
  }

  #cell(event) {
    const id = event.command_id ?? event.execution_id;
    if (!this.#cells.has(id)) {
      this.#cells.set(id, new Cell(this.api, this.sessionId, event));
      this.#waiting.add(this.#cells.get(id));
    }
    this.#changed.add(this.#cells.get(id));
    return this.#cells.get(id);
  }

  #append(entry) {
    this.#changed.add(entry);
    this.#begun.add((this.#last = entry));
    for (const old of this.#begun) {
      if (this.#begun.size <= this.most) break;
      if (old.hasEnded === false) continue;
      for (const collection of [this.#begun, this.#changed]) collection.delete(old);
      this.#cells.delete(old.id);
      this.hasDroppedSome = true;
    }
  }

  /** Adds a cell or a command that may not have started, and so has no event yet. */
  expect(job, { isOwn }) {
    if (job.finished_at && !this.#cells.has(job.id)) return;
    const cell = this.#cell({ [job.argv ? "command_id" : "execution_id"]: job.id, time: job.created_at });
    cell.describe(job);
    cell.isOwn ||= isOwn;
  }

  get sources() {
    return [...this.#begun, ...this.#waiting].flatMap((entry) => entry.source ?? []);
  }

  take(event) {
    if (event.display_id !== undefined) {
      for (const entry of this.#begun) {
        if (entry.outputs?.update(event.output, event.display_id)) this.#changed.add(entry);
      }
    }
    if (event.type === "update_display") return;
    if (event.command_id ?? event.execution_id) {
      const cell = this.#cell(event);
      cell.take(event);
      if (!event.approval && this.#waiting.delete(cell)) this.#append(cell);
    } else if (event.type === "output") {
      if (!this.#last?.isBackground) this.#append(background(this.api));
      this.#last.outputs.add(event.output, event.display_id);
      this.#changed.add(this.#last);
    } else if (event.type === "clear_output") {
      if (this.#last?.isBackground) this.#last.outputs.clear(event.wait);
      if (this.#last) this.#changed.add(this.#last);
    } else {
      const text = noticeText(event);
      if (text) this.#append(notice(text, event));
    }
  }

  paint() {
    for (const entry of this.#changed) entry.paint();
    this.#changed.clear();
    reconcile(
      this.element,
      [...this.#begun, ...this.#waiting].map((entry) => entry.element),
    );
  }
}
