// Follows a session's log over a WebSocket. After any break it goes on from the last event that it saw.

import { path } from "../shared/api.js";

const SESSION_ENDED = 1000;
const FINAL_STATUSES = [400, 401, 403, 404];
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 5000;

export class Feed {
  #session;
  #span;
  #listener;
  #cursor = null;
  #stopping = new AbortController();

  /** It starts `span` events before the end. The listener has `onStart`, `onEvent` and `onState`. */
  constructor(session, span, listener) {
    this.#session = session;
    this.#span = span;
    this.#listener = listener;
  }

  stop() {
    this.#stopping.abort();
  }

  async follow(api) {
    this.stop();
    const { signal } = (this.#stopping = new AbortController());
    let pause = FIRST_PAUSE_MS;
    while (!signal.aborted) {
      let why = "The connection broke.";
      try {
        // A browser does not say why a socket was refused, so this is asked first.
        const session = await api.get(path`v1/sessions/${this.#session}`);
        if (signal.aborted) return;
        const closure = await this.#listen(api, session, signal, () => (pause = FIRST_PAUSE_MS));
        if (closure === SESSION_ENDED) return this.#listener.onState("ended");
      } catch (error) {
        if (FINAL_STATUSES.includes(error.status) && !signal.aborted) {
          return this.#listener.onState("refused", error.message);
        }
        why = error.message;
      }
      if (!signal.aborted) this.#listener.onState("reconnecting", `${why} Reconnecting…`);
      await new Promise((resolve) => setTimeout(resolve, pause));
      pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
    }
  }

  #listen(api, session, signal, onOpen) {
    // A name can pass to another session; and a server that is restored from a backup has a shorter log.
    this.#session = session.id;
    if (this.#cursor === null || this.#cursor > session.last_seq) {
      this.#cursor = Math.max(session.last_seq - this.#span, 0);
      this.#listener.onStart(session, this.#cursor);
    }
    const socket = api.socket(path`v1/sessions/${session.id}/events?after=${this.#cursor}`);
    const report = () => this.#listener.onState(this.#cursor < session.last_seq ? "loading" : "live");
    socket.onopen = () => {
      onOpen();
      report();
    };
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (!("seq" in event)) return;
      this.#cursor = event.seq;
      this.#listener.onEvent(event);
      report();
    };
    signal.onabort = () => {
      socket.onopen = socket.onmessage = null;
      socket.close();
    };
    return new Promise((resolve) => (socket.onclose = ({ code }) => resolve(signal.aborted ? null : code)));
  }
}
