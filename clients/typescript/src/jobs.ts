/** Handles to started jobs, which go on whether or not anyone holds one. cell.ts has a cell's. */

import type { Connection } from "./connection.js";
import { asCommand, type Command, type Execution } from "./results.js";
import type { Abortable, Event, Schemas } from "./types.js";

const MAX_STDIN_BYTES = 4 * 2 ** 20;

export interface EventOptions extends Abortable {
  /** The `seq` of the last event already seen. */
  after?: number;
}

export interface ResultOptions extends Abortable {
  wait?: boolean;
}

/** A handle to a started cell or command. Iterating over it gives its events. */
export abstract class Job<Result extends Execution | Command> implements AsyncIterable<Event> {
  readonly id: string;
  /** @internal */
  protected readonly connection: Connection;
  /** @internal */
  protected readonly path: string;

  /** @internal */
  constructor(connection: Connection, kind: string, job: { id: string; session_id: string }) {
    this.id = job.id;
    this.connection = connection;
    this.path = `/v1/sessions/${job.session_id}/${kind}/${job.id}`;
  }

  /** @internal */
  protected abstract asResult(reply: unknown): Result;

  /** Yield the job's events until it ends. Leaving the loop or aborting it leaves the job running. */
  async *events({ after = 0, signal }: EventOptions = {}): AsyncGenerator<Event, void> {
    for (let hasEnded = false; ; ) {
      for await (const event of this.connection.events(this.path, after, signal)) {
        after = event.seq;
        hasEnded ||= isLast(event);
        yield event;
      }
      if (hasEnded) return;
      // A proxy that speaks HTTP/1.0 to the server passes a broken stream on as a whole one.
      hasEnded = (await this.result({ wait: false, signal })).finished_at !== null;
    }
  }

  [Symbol.asyncIterator](): AsyncGenerator<Event, void> {
    return this.events();
  }

  /** Return the result once the job ends or needs an answer, or with `wait: false` as it stands. */
  async result({ wait = true, signal }: ResultOptions = {}): Promise<Result> {
    return this.asResult(await this.connection.json("GET", this.path, { query: { wait }, signal }));
  }

  /** Cancel the job, whether it is queued or running, and return its result. */
  async cancel({ signal }: Abortable = {}): Promise<Result> {
    const call = { isRepeatable: true, signal };
    return this.asResult(await this.connection.json("POST", `${this.path}/cancel`, call));
  }

  /** @internal Try once to cancel the job, for a caller that has stopped waiting. */
  giveUp(): Promise<void> {
    return this.connection.postCancel(`${this.path}/cancel`);
  }
}

/** A handle to a command that has been started. */
export class Process extends Job<Command> {
  /** @internal */
  constructor(connection: Connection, accepted: Schemas["Command"]) {
    super(connection, "commands", accepted);
  }

  /** @internal */
  protected asResult(reply: unknown): Command {
    return asCommand(reply as Schemas["Command"]);
  }

  /** Write to the command's stdin, if it was started with `keep_stdin_open`. `close` then ends its input. */
  async feed(
    data: string | Uint8Array,
    { close, signal }: Abortable & { close?: boolean } = {},
  ): Promise<void> {
    const all = typeof data === "string" ? new TextEncoder().encode(data) : data;
    for (let start = 0; start < (all.length || 1); start += MAX_STDIN_BYTES) {
      const end = start + MAX_STDIN_BYTES;
      const query = { close: !!close && end >= all.length };
      await this.connection.json("POST", `${this.path}/stdin`, {
        bytes: all.subarray(start, end),
        query,
        signal,
      });
    }
  }

  /** Send the command's process group a signal, by default SIGTERM. */
  async kill(
    name: Schemas["SignalRequest"]["signal"] = "SIGTERM",
    { signal }: Abortable = {},
  ): Promise<void> {
    await this.connection.json("POST", `${this.path}/signal`, { json: { signal: name }, signal });
  }
}

function isLast(event: Event): boolean {
  return event.type === "finished" || event.type === "command_finished";
}

/** Yield a job's events, and cancel the job if the caller stops before their end. */
export async function* cancellingOnExit(
  job: Job<Execution>,
  signal: AbortSignal | undefined,
): AsyncGenerator<Event, void> {
  let hasFinished = false;
  try {
    for await (const event of job.events({ signal })) {
      hasFinished = isLast(event);
      yield event;
    }
  } finally {
    if (!hasFinished) await job.giveUp();
  }
}

/** Wait for a job's result. An abort cancels the job. */
export async function resultCancellingOnAbort<Result extends Execution | Command>(
  job: Job<Result>,
  signal: AbortSignal | undefined,
): Promise<Result> {
  try {
    return await job.result({ signal });
  } catch (error) {
    if (signal?.aborted) await job.giveUp();
    throw error;
  }
}

/** Return `first`, or wait for the job's result if the server answered early, as it needs an approver. */
export async function resultAfterApproval<Result extends Execution | Command>(
  job: Job<Result>,
  first: Result,
  signal: AbortSignal | undefined,
): Promise<Result> {
  return first.status === "awaiting_approval" ? resultCancellingOnAbort(job, signal) : first;
}
