/** The client, which opens sessions and runs code that needs none. */

import { Batch } from "./batches.js";
import { type Cell, runCell, startCell } from "./cell.js";
import { Connection, type Fetch, type Method, type SocketClass } from "./connection.js";
import { Conflict, Invalid, SetupError } from "./errors.js";
import type { WithFunctions } from "./functions.js";
import { Images } from "./images.js";
import type { Execution } from "./results.js";
import { Session } from "./session.js";
import type { Abortable, BatchInfo, Options, Schemas, SessionInfo, Snapshot, VolumeInfo } from "./types.js";
import { type Query, segment, serverToken, serverUrl } from "./urls.js";
import { Volume } from "./volumes.js";

const RETRY_S = 60;

export interface ClientOptions {
  /** The default is CELLBLOCK_URL, or else http://127.0.0.1:8888. In a page, it may be a path. */
  url?: string | undefined;
  /** The default is CELLBLOCK_TOKEN. */
  token?: string | undefined;
  /** For how long a request to a server that is down or full is retried. The default is 60. */
  retry_s?: number | undefined;
  /** What to send requests with, for a proxy or a private certificate authority. */
  fetch?: Fetch | undefined;
  /** What to attach to terminals with, where there is no global `WebSocket`, as in Node.js 20. */
  WebSocket?: SocketClass | undefined;
}

export interface InProject extends Abortable {
  /** For the operator, who otherwise works in the default project. */
  project_id?: string;
}

export type RunOptions = Options<"RunRequest", "code" | "wait" | "functions"> & WithFunctions;
export type BatchRun = Omit<Schemas["RunRequest"], "wait" | "ephemeral" | "functions" | "function_timeout_s">;
export type SessionOptions = Options<"SessionRequest"> & InProject;

/** A client of one Cellblock server. It holds nothing that needs closing. */
export class Client {
  readonly images: Images;
  readonly #connection: Connection;

  /** Set the server's URL and token, without connecting yet. */
  constructor({ url, token, retry_s = RETRY_S, fetch: send, WebSocket }: ClientOptions = {}) {
    if (!(retry_s >= 0)) throw new SetupError("retry_s must be a number of seconds, or 0 for no retries.");
    // fetch is looked up at each call, as frameworks and tests replace it.
    this.#connection = new Connection(
      serverUrl(url),
      serverToken(token),
      retry_s,
      send ?? ((to, init) => fetch(to, init)),
      WebSocket,
    );
    this.images = new Images(this.#connection);
  }

  /** Create a session, or return the one that has this name. */
  async session({ signal, project_id, ...json }: SessionOptions = {}): Promise<Session> {
    const call = { json, query: { project_id }, signal };
    return new Session(this.#connection, await this.#connection.postOnce("/v1/sessions", call), true);
  }

  /** Return an existing session, or throw `NotFound`. */
  async getSession(idOrName: string, { signal }: Abortable = {}): Promise<Session> {
    const path = `/v1/sessions/${segment(idOrName)}`;
    return new Session(this.#connection, await this.#connection.json("GET", path, { signal }), false);
  }

  /** List the open sessions, or with `state: "closed"` those that have ended. `metadata` filters them. */
  sessions(
    options: InProject & { state?: "open" | "closed"; metadata?: Record<string, string> } = {},
  ): Promise<SessionInfo[]> {
    const { signal, metadata = {}, ...others } = options;
    const filters = Object.entries(metadata).map(([key, value]) => [`metadata[${key}]`, value]);
    const query = { ...others, ...Object.fromEntries(filters) };
    return this.#connection.allPages("/v1/sessions", { query, signal });
  }

  /** Run code in a fresh sandbox, which is then destroyed. An abort cancels it. */
  run(code: string, options: RunOptions = {}): Promise<Execution> {
    return runCell(this.#connection, "/v1/run", code, options);
  }

  /** Start code in a fresh sandbox, as `run` does, but return once the sandbox has it. */
  start(code: string, options: RunOptions = {}): Promise<Cell> {
    return startCell(this.#connection, "/v1/run", code, options);
  }

  /** Submit many programs to run in fresh sandboxes. Each is code, or `code` with `run`'s options. */
  async batch(
    runs: Iterable<string | BatchRun>,
    { signal, ...options }: Options<"BatchRequest", "runs"> = {},
  ): Promise<Batch> {
    const json = {
      ...options,
      runs: Array.from(runs, (run) => (typeof run === "string" ? { code: run } : run)),
    };
    return new Batch(this.#connection, await this.#connection.postOnce("/v1/batches", { json, signal }));
  }

  /** Return an existing batch, or throw `NotFound`. */
  async getBatch(id: string, { signal }: Abortable = {}): Promise<Batch> {
    const call = { query: { limit: 0 }, signal };
    return new Batch(
      this.#connection,
      await this.#connection.json("GET", `/v1/batches/${segment(id)}`, call),
    );
  }

  /** List the project's batches, oldest first. */
  batches({ signal, ...query }: InProject = {}): Promise<BatchInfo[]> {
    return this.#connection.allPages("/v1/batches", { query, signal });
  }

  /** List the project's snapshots. */
  snapshots({ signal }: Abortable = {}): Promise<Snapshot[]> {
    return this.#connection.allPages("/v1/snapshots", { signal });
  }

  /** Delete a snapshot. */
  async deleteSnapshot(idOrName: string, { signal }: Abortable = {}): Promise<void> {
    await this.#connection.json("DELETE", `/v1/snapshots/${segment(idOrName)}`, { signal });
  }

  /** Create a volume, or return the one that has this name. */
  async volume(
    name: string,
    { signal, project_id, ...options }: Options<"VolumeRequest", "name"> & InProject = {},
  ): Promise<Volume> {
    const call = { query: { project_id }, isRepeatable: true, signal };
    try {
      const json = { ...options, name };
      return new Volume(
        this.#connection,
        await this.#connection.json("POST", "/v1/volumes", { ...call, json }),
      );
    } catch (error) {
      if (!(error instanceof Conflict)) throw error;
    }
    const found = await this.#connection.json<VolumeInfo>("GET", `/v1/volumes/${segment(name)}`, call);
    if (options.size_mb != null && options.size_mb !== found.size_mb) {
      throw new Conflict(
        "volume_exists",
        `The volume "${name}" exists with size_mb ${found.size_mb}, not ${options.size_mb}.`,
      );
    }
    return new Volume(this.#connection, found);
  }

  /** Return an existing volume or shared folder, or throw `NotFound`. */
  async getVolume(idOrName: string, { signal, ...query }: InProject = {}): Promise<Volume> {
    const path = `/v1/volumes/${segment(idOrName)}`;
    return new Volume(this.#connection, await this.#connection.json("GET", path, { query, signal }));
  }

  /** List the project's volumes and shared folders. */
  volumes({ signal, ...query }: InProject = {}): Promise<VolumeInfo[]> {
    return this.#connection.allPages("/v1/volumes", { query, signal });
  }

  /** Create a token. With `session_id` and `ttl_s`, it is one that a user's page may hold. */
  createToken({ signal, ...json }: Options<"TokenRequest">): Promise<Schemas["NewToken"]> {
    return this.#connection.json("POST", "/v1/tokens", { json, signal });
  }

  /** Call any other route of the API that speaks JSON. Only a GET is repeated if it may have arrived. */
  async request<Reply = unknown>(
    method: Method,
    path: `/${string}`,
    { body, query, signal }: Abortable & { body?: unknown; query?: Query } = {},
  ): Promise<Reply> {
    // Anything else would become part of the host's name, and the token would go there.
    if (!path.startsWith("/")) throw new Invalid("invalid_request", "A route's path starts with a slash.");
    return this.#connection.json(method, path, { json: body, query, signal });
  }
}
