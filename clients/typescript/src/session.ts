/// <reference lib="esnext.disposable" preserve="true" />
/** The calls on one session. */

import { Cell, runCell, startCell } from "./cell.js";
import type { Call, Connection } from "./connection.js";
import { unlessGone } from "./errors.js";
import { Files } from "./files.js";
import type { WithFunctions } from "./functions.js";
import { cancellingOnExit, type EventOptions, Process, resultAfterApproval } from "./jobs.js";
import { asCommand, asExecution, type Command, type Execution } from "./results.js";
import { Terminal } from "./terminals.js";
import {
  definitions,
  type Formats,
  findCalls,
  messages,
  type Outcome,
  type ToolCall,
  type Vendor,
} from "./tool-formats.js";
import type {
  Abortable,
  Event,
  Options,
  PortLink,
  Schemas,
  SessionInfo,
  Snapshot,
  TerminalInfo,
  Tool,
  ToolEvent,
  ToolResult,
  Variable,
} from "./types.js";
import { segment } from "./urls.js";

/** A string is for Bash. A list is a program and its arguments, which are passed as they are. */
export type Argv = string | readonly string[];
export type StartOptions = Options<"ExecutionRequest", "code" | "wait" | "functions"> & WithFunctions;
export type CellOptions = Omit<StartOptions, "allow_input">;
export type StartCommandOptions = Options<"CommandRequest", "argv" | "wait">;
export type CommandOptions = Omit<StartCommandOptions, "keep_stdin_open">;

export interface CallToolsOptions extends Abortable {
  /** Gets each call's events as they come, and is awaited. */
  on_event?: (call: ToolCall, event: ToolEvent) => unknown;
}

/**
 * A handle to a session: a sandbox with its kernels, files and history.
 *
 * `await using` deletes a session that was created with no name. Any other stays open.
 */
export class Session implements AsyncDisposable {
  readonly id: string;
  readonly name: string | null;
  readonly files: Files;
  readonly #connection: Connection;
  readonly #path: string;
  readonly #isTemporary: boolean;

  /** @internal */
  constructor(connection: Connection, found: SessionInfo, isOurs: boolean) {
    this.id = found.id;
    this.name = found.name;
    this.#connection = connection;
    this.#path = `/v1/sessions/${found.id}`;
    this.#isTemporary = isOurs && found.name === null;
    this.files = new Files(connection, this.#path);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#isTemporary) await this.delete();
  }

  /** Run a cell to its end. An error in the code is a result, not an exception. An abort cancels the cell. */
  run(code: string, options: CellOptions = {}): Promise<Execution> {
    return runCell(this.#connection, `${this.#path}/executions`, code, options);
  }

  /** Queue a cell, and return a handle to it at once. */
  start(code: string, options: StartOptions = {}): Promise<Cell> {
    return startCell(this.#connection, `${this.#path}/executions`, code, options);
  }

  /** Run a cell, and yield its events as they come. Leaving the loop early cancels the cell. */
  async *stream(code: string, options: CellOptions = {}): AsyncGenerator<Event, void> {
    yield* cancellingOnExit(await this.start(code, options), options.signal);
  }

  /** Return a handle to a cell that was started earlier, by any client. `functions` answer its calls. */
  async cell(id: string, { signal, functions }: Abortable & WithFunctions = {}): Promise<Cell> {
    return new Cell(this.#connection, await this.#get(`/executions/${segment(id)}`, signal), { functions });
  }

  /** Run a process to its end. An abort cancels it. */
  async command(command: Argv, { signal, ...options }: CommandOptions = {}): Promise<Command> {
    const first = await this.#postOnce<"Command">("/commands", { ...options, argv: argvOf(command) }, signal);
    return resultAfterApproval(new Process(this.#connection, first), asCommand(first), signal);
  }

  /** Start a process, and return a handle to it at once. */
  async startCommand(command: Argv, { signal, ...options }: StartCommandOptions = {}): Promise<Process> {
    const body = { ...options, argv: argvOf(command), wait: false };
    return new Process(this.#connection, await this.#postOnce<"Command">("/commands", body, signal));
  }

  /** Return a handle to a command that was started earlier, by any client. */
  async process(id: string, { signal }: Abortable = {}): Promise<Process> {
    return new Process(this.#connection, await this.#get(`/commands/${segment(id)}`, signal));
  }

  /** Return tool definitions that describe this session, for the `tools` of a request to a model. */
  async tools<V extends Vendor>(vendor: V, { signal }: Abortable = {}): Promise<Formats[V]["definition"][]> {
    return definitions(vendor, (await this.#get<{ items: Tool[] }>("/tools", signal)).items);
  }

  /** Carry out one tool call. What the model got wrong is a result with `is_error`. An abort cancels it. */
  callTool(name: string, input: unknown, { signal }: Abortable = {}): Promise<ToolResult> {
    return this.#postOnce<"ToolResult">(toolPath(name), input ?? {}, signal);
  }

  /** Carry out one tool call, and yield its job's events and then its result. Leaving early cancels it. */
  streamTool(name: string, input: unknown, { signal }: Abortable = {}): AsyncGenerator<ToolEvent, void> {
    const [path, call] = [this.#path + toolPath(name), { json: input ?? {}, signal }];
    return this.#connection.streamOnce<ToolEvent>(path, call, (event) => event.type === "tool_result");
  }

  /** Run the tool calls in a model's reply, in order, and return the messages to append, if any. */
  async callTools<V extends Vendor>(
    vendor: V,
    reply: unknown,
    { on_event, signal }: CallToolsOptions = {},
  ): Promise<Formats[V]["message"][]> {
    const outcomes: Outcome[] = [];
    for (const call of findCalls(vendor, reply)) {
      if (!on_event) {
        outcomes.push([call, await this.callTool(call.name, call.arguments, { signal })]);
        continue;
      }
      for await (const event of this.streamTool(call.name, call.arguments, { signal })) {
        await on_event(call, event);
        if (event.type === "tool_result") outcomes.push([call, event.result]);
      }
    }
    return messages(vendor, outcomes);
  }

  /** Open a terminal, by default with a shell, or return the running one that has this name. */
  async openTerminal({ signal, ...fields }: Options<"TerminalRequest"> = {}): Promise<Terminal> {
    return new Terminal(this.#connection, await this.#postOnce<"Terminal">("/terminals", fields, signal));
  }

  /** Return a handle to a terminal that was opened earlier, by any client. */
  async terminal(idOrName: string, { signal }: Abortable = {}): Promise<Terminal> {
    return new Terminal(this.#connection, await this.#get(`/terminals/${segment(idOrName)}`, signal));
  }

  /** List the running terminals, and the last few that have ended. */
  async terminals({ signal }: Abortable = {}): Promise<TerminalInfo[]> {
    return (await this.#get<{ items: TerminalInfo[] }>("/terminals", signal)).items;
  }

  /** Create a session with a copy of this one's variables, processes and files. */
  async fork({ signal, ...options }: Options<"ForkRequest"> = {}): Promise<Session> {
    return new Session(this.#connection, await this.#postOnce<"Session">("/fork", options, signal), true);
  }

  /** Save the session's state as a snapshot, which new sessions can start from. */
  snapshot({ signal, ...json }: Options<"SnapshotRequest"> = {}): Promise<Snapshot> {
    return this.#post("/snapshots", { json, signal });
  }

  /** Save the session to disk and free its sandbox. Its next use wakes it. */
  hibernate({ signal }: Abortable = {}): Promise<SessionInfo> {
    return this.#post("/hibernate", { isRepeatable: true, signal });
  }

  /** Say who else may use a signed-in user's session. This replaces what was said before. */
  share({ signal, ...json }: Options<"SharingRequest"> = {}): Promise<SessionInfo> {
    return this.#connection.json("PUT", `${this.#path}/sharing`, { json, signal });
  }

  /** Create a URL for an HTTP or WebSocket service that runs in the session. */
  port(port: number, { signal, ...options }: Options<"PortRequest", "port"> = {}): Promise<PortLink> {
    return this.#post("/ports", { json: { ...options, port }, isRepeatable: true, signal });
  }

  /** Return the session's present state, limits and metadata. */
  info({ signal }: Abortable = {}): Promise<SessionInfo> {
    return this.#get("", signal);
  }

  /** Change some limits, or replace the metadata. A change that costs the variables needs `allow_loss`. */
  update({ signal, ...json }: Options<"SessionUpdate">): Promise<SessionInfo> {
    return this.#connection.json("PATCH", this.#path, { json, isRepeatable: true, signal });
  }

  /** List the session's executions, oldest first. */
  async history({ signal }: Abortable = {}): Promise<Execution[]> {
    const all = await this.#connection.allPages<Schemas["Execution"]>(`${this.#path}/executions`, { signal });
    return all.map(asExecution);
  }

  /** List the first kernel's variables, each with its type and a preview. */
  async variables({ signal }: Abortable = {}): Promise<Variable[]> {
    return (await this.#get<{ items: Variable[] }>("/variables", signal)).items;
  }

  /** Return the history as the JSON of an .ipynb file. */
  notebook({ signal }: Abortable = {}): Promise<Record<string, unknown>> {
    return this.#get("/notebook", signal);
  }

  /** Yield all of the session's events, whichever client causes them, until it closes. */
  events({ after = 0, signal }: EventOptions = {}): AsyncGenerator<Event, void> {
    return this.#connection.events(`${this.#path}/events`, after, signal);
  }

  /** Interrupt the running cell of every kernel, and return once they have ended. */
  async interrupt({ signal, ...json }: Options<"KernelChoice"> = {}): Promise<void> {
    await this.#post("/interrupt", { json, signal });
  }

  /** Restart the first kernel, which loses its variables and queued cells. Files stay. */
  async restart({ signal, ...json }: Options<"KernelChoice"> = {}): Promise<void> {
    await this.#post("/restart", { json, signal });
  }

  /** Delete the session with its files and history. It is no error if it is gone already. */
  delete({ signal }: Abortable = {}): Promise<void> {
    return unlessGone(this.#connection.json("DELETE", this.#path, { isRepeatable: true, signal }));
  }

  #get<T>(path: string, signal: AbortSignal | undefined): Promise<T> {
    return this.#connection.json("GET", this.#path + path, { signal });
  }

  #post<T>(path: string, call: Call): Promise<T> {
    return this.#connection.json("POST", this.#path + path, call);
  }

  #postOnce<Name extends keyof Schemas>(
    path: string,
    json: unknown,
    signal: AbortSignal | undefined,
  ): Promise<Schemas[Name]> {
    return this.#connection.postOnce(this.#path + path, { json, signal });
  }
}

function argvOf(command: Argv): readonly string[] {
  return typeof command === "string" ? ["/bin/bash", "-c", command] : command;
}

/** Return a tool's route. A model may make up any name, and should hear that it is unknown. */
function toolPath(name: string): string {
  return `/tools/${segment(name.replace(/^\.{0,2}$|\p{Surrogate}/gu, "?"))}`;
}
