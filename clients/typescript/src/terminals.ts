/** The calls on one terminal. */

import type { Connection } from "./connection.js";
import { unlessGone } from "./errors.js";
import { TerminalViewer } from "./terminal-viewer.js";
import type { Abortable, Options, TerminalInfo } from "./types.js";

/** A handle to a process on a pseudo-terminal. It goes on whether or not anyone is attached. */
export class Terminal {
  readonly id: string;
  readonly name: string | null;
  readonly #connection: Connection;
  readonly #path: string;

  /** @internal */
  constructor(connection: Connection, found: TerminalInfo) {
    this.id = found.id;
    this.name = found.name;
    this.#connection = connection;
    this.#path = `/v1/sessions/${found.session_id}/terminals/${found.id}`;
  }

  /** Connect to its input and output, from its scrollback's start or from the `position` in `after`. */
  async attach({ after = 0, signal }: Abortable & { after?: number } = {}): Promise<TerminalViewer> {
    const viewer = new TerminalViewer(this.#connection, this.#path, after, signal);
    await viewer.opened;
    return viewer;
  }

  /** Return its size, and whether and how it has ended. */
  info({ signal }: Abortable = {}): Promise<TerminalInfo> {
    return this.#connection.json("GET", this.#path, { signal });
  }

  /** Change its size, for everyone who is attached. */
  resize({ signal, ...json }: Options<"TerminalSize">): Promise<TerminalInfo> {
    return this.#connection.json("PATCH", this.#path, { json, isRepeatable: true, signal });
  }

  /** Close it, and end its processes. It is no error if it is gone already. */
  close({ signal }: Abortable = {}): Promise<void> {
    return unlessGone(this.#connection.json("DELETE", this.#path, { isRepeatable: true, signal }));
  }
}
