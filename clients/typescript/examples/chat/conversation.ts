/** One conversation: the loop between a model and its session, and what the page is told of it. */

import { stripVTControlCharacters } from "node:util";
import { type Image, imageOf, type Session, type ToolEvent, textOf } from "cellblock";
import { type Message, reply } from "./model.js";

const MAX_STEPS = 10;

export type Update =
  | { type: "reply" | "code" | "output" | "problem"; text: string }
  | ({ type: "image" } & Image)
  | { type: "file"; path: string; url: string };

export class Conversation {
  readonly session: Session;
  #messages: Message[] = [];

  constructor(session: Session) {
    this.session = session;
  }

  /** Answer the user, running what the model asks for until it asks for nothing. */
  async answer(text: string, show: (update: Update) => unknown, signal: AbortSignal): Promise<void> {
    const tools = await this.session.tools("anthropic", { signal });
    const messages: Message[] = [...this.#messages, { role: "user", content: text }];
    for (let step = 0; step < MAX_STEPS; step++) {
      const content = await reply(messages, tools);
      for (const block of content) if (block.type === "text") await show({ type: "reply", text: block.text });
      const results = await this.session.callTools("anthropic", content, {
        signal,
        async on_event(_call, event) {
          for (const update of updatesOf(event)) await show(update);
        },
      });
      messages.push({ role: "assistant", content }, ...results);
      if (!results.length) break;
    }
    // A turn that was stopped is forgotten, as a model's API refuses a tool call that has no result.
    this.#messages = messages;
  }
}

function updatesOf(event: ToolEvent): Update[] {
  switch (event.type) {
    case "started":
      return [{ type: "code", text: event.code }];
    case "command_started":
      return [{ type: "code", text: event.argv.at(-1) ?? "" }];
    case "output":
    case "command_output": {
      const image = event.type === "output" && imageOf(event.output);
      return [
        image
          ? { type: "image", ...image }
          : { type: "output", text: stripVTControlCharacters(textOf(event)) },
      ];
    }
    case "finished":
    case "command_finished":
      return event.notes.map((text) => ({ type: "problem", text }));
    case "tool_result":
      return event.result.links.map(({ path, url }) => ({ type: "file", path, url }));
    default:
      return [];
  }
}
