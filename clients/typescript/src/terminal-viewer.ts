/// <reference lib="esnext.disposable" preserve="true" />
/** A terminal's input and output, over a WebSocket that is opened again when it breaks. */

import type { Connection, Socket } from "./connection.js";
import { Conflict, Gone, NoConnection, RequestError } from "./errors.js";
import { Backoff } from "./retries.js";
import type { Schemas } from "./types.js";

const MAX_MESSAGE_BYTES = 2 ** 20;
// A WebSocket cannot be paused, so a program that floods must not fill the memory of a slow reader.
const MAX_UNREAD_CHARS = 16 * 2 ** 20;
const FIRST_ATTEMPTS = 3;
const NORMAL_CLOSURE = 1000;

/** What a terminal sends. An `error` says why input was refused, or why the server is about to hang up. */
export type TerminalEvent =
  | Schemas["TerminalOutput"]
  | Schemas["TerminalResized"]
  | Schemas["TerminalEnded"]
  | ({ type: "error" } & Schemas["ErrorBody"]);

/** A connection to a terminal. Iterating over it gives its events, and leaving the loop detaches. */
export class TerminalViewer implements AsyncIterable<TerminalEvent>, Disposable {
  /** @internal Settles when the first socket opens, or cannot. */
  readonly opened: Promise<void>;
  readonly #connection: Connection;
  readonly #path: string;
  readonly #detached = new AbortController();
  readonly #signal: AbortSignal;
  #position: number;
  #socket: Socket | undefined;
  #unsent: Uint8Array[] = [];
  #unread: TerminalEvent[] = [];
  #unreadChars = 0;
  #outcome: { error?: unknown } | undefined;
  #wakeReader = () => {};

  /** @internal */
  constructor(connection: Connection, path: string, after: number, signal: AbortSignal | undefined) {
    this.#connection = connection;
    this.#path = path;
    this.#position = after;
    this.#signal = signal ? AbortSignal.any([signal, this.#detached.signal]) : this.#detached.signal;
    this.opened = new Promise((resolve, reject) => {
      this.#follow(resolve).then(
        () => this.#end({}),
        (error) => {
          reject(error);
          this.#end(this.#detached.signal.aborted ? {} : { error });
        },
      );
    });
  }

  /** Type text or bytes. While the connection is being restored, they wait. */
  write(data: string | Uint8Array): void {
    if (this.#outcome || this.#signal.aborted) {
      throw new Conflict("terminal_ended", "The terminal has ended, or this viewer is no longer attached.");
    }
    const bytes = typeof data === "string" ? new TextEncoder().encode(data) : data;
    for (let at = 0; at < bytes.length; at += MAX_MESSAGE_BYTES) {
      this.#unsent.push(new Uint8Array(bytes.subarray(at, at + MAX_MESSAGE_BYTES)));
    }
    this.#flush();
  }

  /** Disconnect. The terminal goes on. */
  detach(): void {
    this.#detached.abort();
  }

  [Symbol.dispose](): void {
    this.detach();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<TerminalEvent, void> {
    try {
      while (!this.#detached.signal.aborted) {
        this.#signal.throwIfAborted();
        const event = this.#unread.shift();
        if (event) {
          if (event.type === "output") this.#unreadChars -= event.data.length;
          yield event;
        } else if (!this.#outcome) {
          await new Promise<void>((resolve) => {
            this.#wakeReader = resolve;
          });
        } else if ("error" in this.#outcome) throw this.#outcome.error;
        else return;
      }
    } finally {
      this.detach();
    }
  }

  /** Keep a socket open until the terminal ends. */
  async #follow(onOpen: () => void): Promise<void> {
    const backoff = new Backoff(this.#connection.retryS);
    for (let attempt = 1, hasOpened = false; ; attempt++) {
      const { code, last } = await this.#serveSocket(() => {
        hasOpened = true;
        onOpen();
      });
      if (last?.type === "ended") return;
      if (last?.type === "error" && code === NORMAL_CLOSURE)
        throw new Gone(last.error.code, last.error.message);
      if (last && last.type !== "error") backoff.reset();
      // A WebSocket does not say why it failed. This does, and it waits for a server that is away.
      await this.#connection.json("GET", this.#path, { signal: this.#signal });
      if (!hasOpened && attempt === FIRST_ATTEMPTS) {
        const advice =
          "Check the token's role, the project's allow_terminals, and that any proxy passes WebSockets.";
        throw new RequestError("socket_refused", `The terminal's WebSocket was refused. ${advice}`);
      }
      const broken = new NoConnection("no_connection", "The terminal's WebSocket could not be opened again.");
      await backoff.pauseAfter(broken, this.#signal);
    }
  }

  /** Open a socket, and take its messages until it closes. Return its close code and its last message. */
  #serveSocket(onOpen: () => void): Promise<{ code: number; last: TerminalEvent | undefined }> {
    this.#signal.throwIfAborted();
    const socket = this.#connection.socket(this.#path, { after: this.#position });
    return new Promise((resolve, reject) => {
      let last: TerminalEvent | undefined;
      let isOver = false;
      const finish = (settle: () => void) => {
        if (isOver) return;
        isOver = true;
        this.#socket = undefined;
        this.#signal.removeEventListener("abort", abort);
        settle();
        socket.close();
      };
      const abort = () => finish(() => reject(this.#signal.reason));
      this.#signal.addEventListener("abort", abort);
      socket.addEventListener("open", () => {
        this.#socket = socket;
        this.#flush();
        onOpen();
      });
      socket.addEventListener("message", ({ data }) => {
        if (isOver) return;
        last = JSON.parse(data as string) as TerminalEvent;
        this.#keep(last);
      });
      // Node.js sends no `close` after a failed handshake.
      socket.addEventListener("error", () => finish(() => resolve({ code: 0, last })));
      socket.addEventListener("close", ({ code }) => finish(() => resolve({ code, last })));
    });
  }

  #keep(event: TerminalEvent): void {
    if (event.type === "output") {
      this.#position = event.position;
      this.#unreadChars += event.data.length;
      if (this.#unreadChars > MAX_UNREAD_CHARS) {
        this.#unread = this.#unread.filter(({ type }) => type !== "output");
        this.#unreadChars = event.data.length;
        event.follows_gap = true;
      }
    }
    this.#unread.push(event);
    this.#wakeReader();
  }

  #flush(): void {
    if (this.#socket) for (const bytes of this.#unsent.splice(0)) this.#socket.send(bytes);
  }

  #end(outcome: { error?: unknown }): void {
    this.#outcome = outcome;
    this.#unsent = [];
    this.#wakeReader();
  }
}
