// Joins one terminal's WebSocket to a frame that draws it. After any break it goes on from the last output.

import { ApiError } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";

const FINAL_STATUSES = [401, 403, 404, 410];
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 5000;
// A browser's socket cannot push back. With this much undrawn, it is closed until the frame has caught up.
const MOST_UNDRAWN_CHARS = 2_000_000;
const CLEAR_SCREEN = "\x1bc";

export class TerminalLink {
  frame = h("iframe", { title: "Terminal", sandbox: "allow-scripts", src: "console/terminal/index.html" });
  #api;
  #route;
  #listener;
  #socket = null;
  #position = 0;
  #undrawn = 0;
  #size = {};
  #stopping = new AbortController();
  #closing = new AbortController();

  /** The listener has `onReady`, `onNote` and `onEnd`. */
  constructor(api, route, listener) {
    [this.#api, this.#route, this.#listener] = [api, route, listener];
    const onmessage = ({ source, data }) => source && source === this.frame.contentWindow && this.#hear(data);
    addEventListener("message", onmessage, { signal: this.#closing.signal });
  }

  tell(type, fields) {
    this.frame.contentWindow?.postMessage({ type, ...fields }, "*");
  }

  /** Lets go of the socket. The frame loads again when it is next shown, which starts another. */
  pause() {
    this.#stopping.abort();
  }

  close() {
    this.pause();
    this.#closing.abort();
  }

  #hear({ type, data, rows, cols, length }) {
    if (type === "ready") {
      this.#position = this.#undrawn = 0;
      this.#listener.onReady();
      this.#follow();
    } else if (type === "drawn") {
      this.#undrawn -= length;
    } else if (this.#socket?.readyState === WebSocket.OPEN) {
      this.#resize(rows, cols);
      if (type !== "input") return;
      this.#socket.send(typeof data === "string" ? new TextEncoder().encode(data) : data);
      this.#listener.onNote(null);
    } else if (type === "resize") {
      this.#size.wanted = { rows, cols };
    }
  }

  #resize(rows, cols) {
    if (rows === this.#size.rows && cols === this.#size.cols) return;
    this.#size = { rows, cols };
    this.#socket.send(JSON.stringify({ type: "resize", rows, cols }));
  }

  async #follow() {
    this.pause();
    const { signal } = (this.#stopping = new AbortController());
    let pause = FIRST_PAUSE_MS;
    while (!signal.aborted) {
      let why = "The connection broke.";
      try {
        // A browser does not say why a socket was refused, so this is asked first.
        await this.#api.get(this.#route);
        if (!signal.aborted) await this.#listen(signal, () => (pause = FIRST_PAUSE_MS));
      } catch (error) {
        why = explain(error);
        if (FINAL_STATUSES.includes(error.status)) return signal.aborted || this.#listener.onNote(why);
      }
      if (signal.aborted) return;
      this.#listener.onNote(this.#undrawn ? "Catching up with the output…" : `${why} Reconnecting…`);
      do await new Promise((resolve) => setTimeout(resolve, pause));
      while (this.#undrawn && !signal.aborted);
      pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
    }
  }

  #listen(signal, onOpen) {
    const socket = (this.#socket = this.#api.socket(`${this.#route}?after=${this.#position}&wake=false`));
    const hangUp = () => {
      socket.onopen = socket.onmessage = null;
      socket.close();
    };
    socket.onopen = () => {
      onOpen();
      this.#listener.onNote(null);
      if (this.#size.wanted) this.#resize(this.#size.wanted.rows, this.#size.wanted.cols);
    };
    socket.onmessage = ({ data }) => {
      this.#take(JSON.parse(data));
      if (this.#undrawn > MOST_UNDRAWN_CHARS) hangUp();
    };
    signal.onabort = hangUp;
    return new Promise((resolve) => (socket.onclose = resolve));
  }

  #take(message) {
    if (message.type === "output") {
      const data = (message.follows_gap ? CLEAR_SCREEN : "") + message.data;
      this.#position = message.position;
      this.#undrawn += data.length;
      this.tell("output", { data, is_replay: message.is_replay });
    } else if (message.type === "size") {
      this.#size = { rows: message.rows, cols: message.cols };
      this.tell("size", this.#size);
    } else if (message.type === "ended") {
      this.pause();
      this.#listener.onEnd(message);
    } else if (message.type === "error") {
      this.#listener.onNote(explain(new ApiError(0, message.error)));
    }
  }
}
