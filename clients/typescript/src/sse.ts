/** A parser of server-sent events, in the format that Cellblock writes. */

export interface ServerSentEvent {
  event?: string;
  data: string;
}

/** Takes a stream's bytes in pieces of any size, and gives the events that each piece completes. */
export class SseParser {
  readonly #decoder = new TextDecoder();
  #line = "";
  #fields: Partial<ServerSentEvent> = {};

  push(chunk: Uint8Array): ServerSentEvent[] {
    const events: ServerSentEvent[] = [];
    // Only the new text is searched, as one line can be a picture of megabytes.
    const lines = this.#decoder.decode(chunk, { stream: true }).split("\n");
    lines[0] = this.#line + lines[0];
    this.#line = lines.pop() ?? "";
    for (const line of lines) {
      const name = (["event", "data"] as const).find((each) => line.startsWith(`${each}: `));
      if (name) this.#fields[name] = line.slice(name.length + 2);
      if (line !== "") continue;
      const { data, ...rest } = this.#fields;
      if (data !== undefined) events.push({ ...rest, data });
      this.#fields = {};
    }
    return events;
  }
}
