/** HTTP requests to a server, retried where that is safe, and event streams that resume. */

import {
  errorFromReply,
  Invalid,
  NoConnection,
  RequestError,
  SetupError,
  unexpectedReply,
} from "./errors.js";
import { Backoff, isWorthRetrying, mayHaveRun } from "./retries.js";
import { type ServerSentEvent, SseParser } from "./sse.js";
import type { Abortable, Event } from "./types.js";
import { type Query, queryString } from "./urls.js";

const CANCEL_WAIT_MS = 10_000;
// The server sends a comment every 15 s. A longer silence means a connection that died without a word.
const LONGEST_SILENCE_MS = 45_000;
const PAGE_ITEMS = 1000;
// Node.js says why a request failed. A browser does not.
const NOT_CONNECTED = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "UND_ERR_CONNECT_TIMEOUT"];
const BROKEN_OFF = ["ECONNRESET", "EPIPE", "UND_ERR_SOCKET", "UND_ERR_HEADERS_TIMEOUT"];

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;
export type Method = "GET" | "POST" | "PUT" | "PATCH" | "DELETE";

/** As much of a WebSocket as the SDK uses. */
export interface Socket {
  addEventListener(type: "open" | "error", listener: () => void): void;
  addEventListener(type: "message", listener: (event: { data: unknown }) => void): void;
  addEventListener(type: "close", listener: (event: { code: number }) => void): void;
  send(data: Uint8Array): void;
  close(): void;
}
export type SocketClass = new (url: string, protocols: string[]) => Socket;

export interface Call extends Abortable {
  query?: Query | undefined;
  json?: unknown;
  /** A body to send as it is. */
  bytes?: Blob | Uint8Array;
  headers?: Record<string, string>;
  /** Whether it does no harm if it arrives twice. That goes without saying for a GET, or with a `key`. */
  isRepeatable?: boolean;
  /** The idempotency key. */
  key?: string;
}

/** The SDK's HTTP transport. */
export class Connection {
  readonly url: string;
  readonly #token: string;
  readonly retryS: number;
  readonly #fetch: Fetch;
  readonly #WebSocket: SocketClass | undefined;
  #hasReachedServer = false;

  constructor(url: string, token: string, retryS: number, send: Fetch, Socket: SocketClass | undefined) {
    this.url = url;
    this.#token = token;
    this.retryS = retryS;
    this.#WebSocket = Socket;
    // A browser's fetch refuses to be called as another object's method.
    this.#fetch = (to, init) => send(to, init);
  }

  /** Send a request, retrying where that is safe, and return what `read` makes of the response. */
  async request<T>(
    method: Method,
    path: string,
    call: Call,
    read: (response: Response) => Promise<T>,
  ): Promise<T> {
    const attempts = new Attempts(this.retryS, method, call);
    for (;;) {
      try {
        const response = await this.#attempt(method, path, attempts.next());
        return await this.#guarded(read(response), call.signal);
      } catch (error) {
        await attempts.pauseAfter(error);
      }
    }
  }

  /** Send a request, and return its reply's JSON. */
  async json<T>(method: Method, path: string, call: Call): Promise<T> {
    const text = await this.request(method, path, call, async (response) =>
      response.status === 204 ? undefined : response.text(),
    );
    return text === undefined ? (undefined as T) : parse(text);
  }

  /** Return the items of every page of a listing. */
  async allPages<Item>(path: string, call: Call): Promise<Item[]> {
    const items: Item[] = [];
    let after: string | null = null;
    do {
      const query: Query = { ...call.query, limit: PAGE_ITEMS, after };
      const page = await this.json<{ items: Item[]; next: string | null }>("GET", path, { ...call, query });
      items.push(...page.items);
      after = page.next;
    } while (after);
    return items;
  }

  /** POST with an idempotency key, so that the work happens only once. An abort cancels it. */
  async postOnce<T>(path: string, call: Call): Promise<T> {
    call.signal?.throwIfAborted();
    const key = newKey();
    try {
      return await this.json<T>("POST", path, { ...call, key });
    } catch (error) {
      if (call.signal?.aborted) await this.#cancelByKey(key);
      throw error;
    }
  }

  /** Cancel the work that was sent with an idempotency key. */
  #cancelByKey(key: string): Promise<void> {
    return this.postCancel("/v1/cancel", { idempotency_key: key });
  }

  /** POST a cancellation once, ignoring errors: its caller has another outcome to report. */
  async postCancel(path: string, json?: object): Promise<void> {
    const call = { json, signal: AbortSignal.timeout(CANCEL_WAIT_MS) };
    await this.#attempt("POST", path, call)
      .then((response) => response.arrayBuffer())
      .catch(() => {});
  }

  /** GET a body as a stream. Only the request is retried: a later break fails the stream. */
  async download(path: string, call: Call): Promise<ReadableStream<Uint8Array>> {
    const reader = await this.request("GET", path, call, async (response) => readerOf(response));
    return new ReadableStream({
      pull: async (controller) => {
        const { value } = await this.#guarded(reader.read(), call.signal);
        if (value) controller.enqueue(value);
        else controller.close();
      },
      cancel: (reason) => reader.cancel(reason),
    });
  }

  /** Yield a log's events after the seq `after`, each once and in order, reconnecting after any break. */
  events(path: string, after: number, signal: AbortSignal | undefined): AsyncGenerator<Event, void> {
    return this.#stream("GET", path, { signal }, after);
  }

  /** POST as `postOnce` does, and yield events up to the last. Stopping early cancels the work. */
  async *streamOnce<T extends { seq: number }>(
    path: string,
    call: Call,
    isLast: (event: T) => boolean,
  ): AsyncGenerator<T, void> {
    call.signal?.throwIfAborted();
    const key = newKey();
    let hasEnded = false;
    try {
      for await (const event of this.#stream<T>("POST", path, { ...call, key }, 0, true)) {
        hasEnded = isLast(event);
        yield event;
        if (hasEnded) return;
      }
    } finally {
      if (!hasEnded) await this.#cancelByKey(key);
    }
  }

  /**
   * Yield the events that answer a request. After a break it is sent again, with the last seq seen.
   *
   * With `isEndless`, the reply's end is a break too: the caller knows the last event, and stops there.
   */
  async *#stream<T extends { seq: number }>(
    method: Method,
    path: string,
    call: Call,
    after: number,
    isEndless = false,
  ): AsyncGenerator<T, void> {
    const attempts = new Attempts(this.retryS, method, call);
    for (;;) {
      try {
        const next = attempts.next();
        const headers = { ...next.headers, Accept: "text/event-stream", "Last-Event-ID": `${after}` };
        const response = await this.#attempt(method, path, { ...next, headers });
        for await (const { event: kind, data } of this.#eventsOf(response, call.signal)) {
          call.signal?.throwIfAborted();
          if (kind === "error") throw errorFromReply(data, 503, "0");
          const event = parse<T>(data);
          after = event.seq;
          yield event;
          attempts.noteProgress();
        }
        if (isEndless) throw this.#noConnection("the stream ended early");
        return;
      } catch (error) {
        await attempts.pauseAfter(error);
      }
    }
  }

  async *#eventsOf(
    response: Response,
    signal: AbortSignal | undefined,
  ): AsyncGenerator<ServerSentEvent, void> {
    const [reader, parser] = [readerOf(response), new SseParser()];
    try {
      if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
        throw unexpectedReply(response.status);
      }
      for (;;) {
        const { value } = await this.#guarded(unlessSilent(reader.read()), signal);
        if (!value) return;
        yield* parser.push(value);
      }
    } finally {
      await reader.cancel().catch(() => {});
    }
  }

  /** Begin to open a WebSocket. Its token goes in a subprotocol, as a browser can set no other header. */
  socket(path: string, query: Query): Socket {
    const Class = this.#WebSocket ?? globalThis.WebSocket;
    if (!Class) {
      throw new SetupError(
        "There is no WebSocket here. Use Node.js 22, or give the client the `WebSocket` of the package ws.",
      );
    }
    const token = encodeURIComponent(this.#token).replace(/[()]/g, (mark) => (mark === "(" ? "%28" : "%29"));
    return new Class(this.url.replace(/^http/, "ws") + path + queryString(query), [
      "cellblock",
      `cellblock.token.${token}`,
    ]);
  }

  /** Send a request once, and return its response if that is a success. */
  async #attempt(method: Method, path: string, call: Call): Promise<Response> {
    const headers: Record<string, string> = { ...call.headers, Authorization: `Bearer ${this.#token}` };
    if (call.json !== undefined) headers["Content-Type"] = "application/json";
    const init: RequestInit = {
      method,
      headers,
      body: (call.bytes as BodyInit | undefined) ?? encode(call.json),
      signal: call.signal ?? null,
      // No redirect is followed. With any mode but "error", Node.js keeps a copy of all that it uploads.
      redirect: call.bytes instanceof Blob ? "error" : "manual",
      window: null,
    };
    const response = await this.#guarded(
      this.#fetch(this.url + path + queryString(call.query), init),
      call.signal,
    );
    this.#hasReachedServer = true;
    if (response.ok) return response;
    const body = await this.#guarded(response.text(), call.signal);
    throw errorFromReply(body, response.status, response.headers.get("Retry-After"));
  }

  /** Wait for a step that uses the network, and turn its failure into a `NoConnection`. */
  async #guarded<T>(step: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
    try {
      return await step;
    } catch (error) {
      signal?.throwIfAborted();
      throw error instanceof RequestError ? error : this.#noConnection(error);
    }
  }

  #noConnection(error: unknown): NoConnection {
    const cause = (error as { cause?: { code?: string; syscall?: string } })?.cause;
    const { code = "", syscall } = cause ?? {};
    const wasSent = !NOT_CONNECTED.includes(code) && syscall !== "connect";
    this.#hasReachedServer ||= wasSent && BROKEN_OFF.includes(code);
    const origin = globalThis.location?.origin;
    const cors = origin ? ` with ${origin} in cors_origins` : "";
    const advice = `Check the URL, and that the server runs${cors}.`;
    const message = `No answer from ${this.url} (${code || cause || error}). ${advice}`;
    // A server that was never there is more likely a wrong URL than a restart.
    const retry_after_s = this.#hasReachedServer ? 0 : undefined;
    return new NoConnection(wasSent ? "no_connection" : "unreachable", message, {
      retry_after_s,
      cause: error,
    });
  }
}

/** The attempts at one request: the headers of each, and the pauses between them. */
class Attempts {
  readonly #call: Call;
  readonly #isRepeatable: boolean;
  readonly #backoff: Backoff;
  #sentAt = 0;
  #firstSentAt: number | undefined;

  constructor(retryS: number, method: Method, call: Call) {
    this.#call = call;
    this.#isRepeatable = method === "GET" || !!call.isRepeatable || !!call.key;
    this.#backoff = new Backoff(retryS);
  }

  next(): Call {
    const { key, headers } = this.#call;
    this.#sentAt = performance.now();
    if (!key) return this.#call;
    // By this a cluster knows whether a node that has died may have had the request.
    const age =
      this.#firstSentAt === undefined ? "0" : ((this.#sentAt - this.#firstSentAt + 1) / 1000).toFixed(3);
    return { ...this.#call, headers: { ...headers, "Idempotency-Key": key, "Idempotency-Age": age } };
  }

  noteProgress(): void {
    this.#firstSentAt ??= this.#sentAt;
    this.#backoff.reset();
  }

  /** Wait for the next attempt, or throw `error` if there is to be none. */
  async pauseAfter(error: unknown): Promise<void> {
    if (!isWorthRetrying(error, this.#isRepeatable)) throw error;
    if (mayHaveRun(error)) this.#firstSentAt ??= this.#sentAt;
    await this.#backoff.pauseAfter(error, this.#call.signal);
  }
}

/** Return a new idempotency key. A page that is not on HTTPS has no `crypto.randomUUID`. */
function newKey(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Parse the JSON of a successful reply. */
function parse<T>(text: string): T {
  try {
    return JSON.parse(text);
  } catch {
    throw unexpectedReply(200);
  }
}

function encode(json: unknown): string | null {
  try {
    return json === undefined ? null : JSON.stringify(json);
  } catch (cause) {
    throw new Invalid("invalid_request", `The request cannot be sent as JSON: ${cause}`, { cause });
  }
}

function readerOf(response: Response): ReadableStreamDefaultReader<Uint8Array> {
  if (!response.body) throw unexpectedReply(response.status);
  return response.body.getReader();
}

function unlessSilent<T>(reading: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error("the stream fell silent")), LONGEST_SILENCE_MS);
    reading.finally(() => clearTimeout(timer)).then(resolve, reject);
  });
}
