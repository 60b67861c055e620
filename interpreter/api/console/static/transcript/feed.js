// Follows a session's log over a WebSocket. After any break it goes on from the last event that it saw.

import { path } from "../shared/api.js";
import { explain } from "../shared/errors.js";

const SESSION_ENDED = 1000;
const FINAL_STATUSES = [400, 401, 403, 404];
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 5000;

/** Fetches what no event tells: whether the token may run code, and which jobs have yet to start. */
async function fetchRoleAndQueue(api, { id }) {
  const unfinished = (kind) => api.getAll(path`v1/sessions/${id}/${kind}?unfinished=true`);
  const [identity, ...jobs] = await Promise.all([
    api.get("v1/identity"),
    unfinished("executions"),
    unfinished("commands"),
  ]);
  return {
    mayRun: identity.permissions.includes("run"),
    waiting: jobs.flat().filter((job) => !job.started_at),
  };
}

export class Feed {
  #session;
  #span;
  #listener;
  #cursor = null;
  #stopping = new AbortController();

  /** It starts `span` events before the end. The listener has `onStart`, `onConnect`, `onEvent` and `onState`. */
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
        const roleAndQueue = await fetchRoleAndQueue(api, session);
        if (signal.aborted) return;
        this.#placeCursor(session);
        this.#listener.onConnect(roleAndQueue);
        const closure = await this.#listen(api, session, signal, () => (pause = FIRST_PAUSE_MS));
        if (closure === SESSION_ENDED) return this.#listener.onState("ended");
      } catch (error) {
        if (FINAL_STATUSES.includes(error.status) && !signal.aborted) {
          return this.#listener.onState("refused", explain(error));
        }
        why = explain(error);
      }
      if (!signal.aborted) this.#listener.onState("reconnecting", `${why} Reconnecting…`);
      await new Promise((resolve) => setTimeout(resolve, pause));
      pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
    }
  }

  #placeCursor(session) {
    // A name can pass to another session; and a server that is restored from a backup has a shorter log.
    this.#session = session.id;
    if (this.#cursor === null || this.#cursor > session.last_seq) {
      this.#cursor = Math.max(session.last_seq - this.#span, 0);
      this.#listener.onStart(session, this.#cursor);
    }
  }

  #listen(api, session, signal, onOpen) {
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
