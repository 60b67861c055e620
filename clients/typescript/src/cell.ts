/** The starting of a cell, and the handle to it. */

import type { Connection } from "./connection.js";
import { CallAnswerer, declarations, type WithFunctions } from "./functions.js";
import {
  type EventOptions,
  Job,
  type ResultOptions,
  resultAfterApproval,
  resultCancellingOnAbort,
} from "./jobs.js";
import { asExecution, type Execution } from "./results.js";
import type { Abortable, Event, Schemas, SessionInfo } from "./types.js";

/** A handle to a started cell. It answers function calls while you await its result or follow its events. */
export class Cell extends Job<Execution> {
  readonly #sessionPath: string;
  readonly #answerer: CallAnswerer | undefined;
  readonly #isNew: boolean;

  /** @internal `isNew` says that this handle started the cell, so that no other has answered its calls. */
  constructor(
    connection: Connection,
    accepted: Schemas["Execution"],
    { functions, isNew = false }: WithFunctions & { isNew?: boolean } = {},
  ) {
    super(connection, "executions", accepted);
    this.#sessionPath = `/v1/sessions/${accepted.session_id}`;
    this.#answerer = functions && new CallAnswerer(connection, this.path, functions);
    this.#isNew = isNew;
  }

  /** @internal */
  protected asResult(reply: unknown): Execution {
    return asExecution(reply as Schemas["Execution"]);
  }

  override events(options: EventOptions = {}): AsyncGenerator<Event, void> {
    return this.#answerer ? this.#eventsAnswering(this.#answerer, options) : super.events(options);
  }

  override async result({ wait = true, signal }: ResultOptions = {}): Promise<Execution> {
    const answerer = this.#answerer;
    if (!(wait && answerer)) return super.result({ wait, signal });
    for await (const event of this.events({ signal })) {
      if (
        event.type === "input_request" ||
        (event.type === "function_call" && !answerer.handles(event.name))
      ) {
        const view = await super.result({ wait: false, signal });
        if (view.input_request || view.function_calls.some(({ name }) => !answerer.handles(name)))
          return view;
      }
    }
    return super.result({ signal });
  }

  override cancel(options: Abortable = {}): Promise<Execution> {
    this.#answerer?.abandon();
    return super.cancel(options);
  }

  /** @internal */
  override giveUp(): Promise<void> {
    this.#answerer?.abandon();
    return super.giveUp();
  }

  /** Answer `input()` or `getpass()`. */
  async answer(value: string, { signal }: Abortable = {}): Promise<void> {
    await this.connection.json("POST", `${this.path}/input`, { json: { value, wait: false }, signal });
  }

  /** Answer one of the result's `function_calls` yourself, with a value or an error's message. */
  async answerFunction(
    id: string,
    answer: { value: unknown } | { error: string },
    { signal }: Abortable = {},
  ): Promise<void> {
    const json = { ...("error" in answer ? answer : { value: answer.value ?? null }), id, wait: false };
    await this.connection.json("POST", `${this.path}/function-results`, { json, signal });
  }

  async *#eventsAnswering(answerer: CallAnswerer, options: EventOptions): AsyncGenerator<Event, void> {
    const { after = 0 } = options;
    const signal = options.signal ? AbortSignal.any([options.signal, answerer.failed]) : answerer.failed;
    let knownSeq = this.#isNew && after === 0 ? 0 : await this.#catchUp(answerer, signal);
    for await (const event of super.events({ after, signal })) {
      if (event.type === "function_call" && event.seq > knownSeq) answerer.begin(event);
      else if (event.type === "function_result" && !event.was_answered) answerer.abandon(event.id);
      else if (event.type === "gap") knownSeq = await this.#catchUp(answerer, signal);
      else if (event.type === "finished") answerer.abandon();
      yield event;
    }
  }

  /** Begin the pending calls. Return the seq up to which any other call has had its answer. */
  async #catchUp(answerer: CallAnswerer, signal: AbortSignal): Promise<number> {
    const { last_seq } = await this.connection.json<SessionInfo>("GET", this.#sessionPath, { signal });
    for (const call of (await super.result({ wait: false, signal })).function_calls) answerer.begin(call);
    return last_seq;
  }
}

/** Send a cell to the route `path`, and return a handle to it at once. */
export async function startCell(
  connection: Connection,
  path: string,
  code: string,
  { signal, functions, ...fields }: Abortable & WithFunctions,
): Promise<Cell> {
  const json = { ...fields, code, wait: false, functions: functions && declarations(functions) };
  return new Cell(connection, await connection.postOnce(path, { json, signal }), { functions, isNew: true });
}

/** Send a cell to the route `path`, and wait for its result. With no functions, that takes one request. */
export async function runCell(
  connection: Connection,
  path: string,
  code: string,
  options: Abortable & WithFunctions,
): Promise<Execution> {
  const { signal, functions, ...fields } = options;
  if (functions) return resultCancellingOnAbort(await startCell(connection, path, code, options), signal);
  const first = await connection.postOnce<Schemas["Execution"]>(path, { json: { ...fields, code }, signal });
  return resultAfterApproval(new Cell(connection, first), asExecution(first), signal);
}
