/** The caller's functions that a cell's code may call, and the answering of their calls. */

import type { Connection } from "./connection.js";
import { Conflict, Invalid } from "./errors.js";
import type { Schemas } from "./types.js";

const MAX_BODY_BYTES = 8 * 2 ** 20;
const MAX_ERROR_CHARS = 64 * 2 ** 10;

/**
 * A function of yours, sync or async. It gets the call's arguments by name, which untrusted code chose.
 *
 * Its value goes to the code as JSON, and what it throws is raised there. `signal` is aborted if the code
 * stops waiting.
 */
// biome-ignore lint/suspicious/noExplicitAny: Only its author knows what a function's schema allows.
export type Handler = (input: any, context: { signal: AbortSignal }) => unknown;

/** A function with a docstring or a schema. With no `handler`, you answer it with `cell.answerFunction`. */
export type FunctionDefinition = Omit<Schemas["FunctionDeclaration"], "name"> & { handler?: Handler };

export type Functions = Record<string, Handler | FunctionDefinition>;

export interface WithFunctions {
  /** Functions of yours that the code may call, by their names in Python. */
  functions?: Functions | undefined;
}

function definitionOf(given: Handler | FunctionDefinition): FunctionDefinition {
  return typeof given === "function" ? { handler: given } : given;
}

/** Return the functions as the API takes them. */
export function declarations(functions: Functions): Schemas["FunctionDeclaration"][] {
  if (Array.isArray(functions)) throw new TypeError("`functions` is an object, as in { lookup, send }.");
  return Object.entries(functions).map(([name, given]) => {
    const { handler: _, ...declaration } = definitionOf(given);
    return { ...declaration, name };
  });
}

/** Calls the functions of one cell side by side, each call once, and sends their results. */
export class CallAnswerer {
  readonly #connection: Connection;
  readonly #cellPath: string;
  readonly #handlers: Map<string, Handler | undefined>;
  readonly #begun = new Set<string>();
  readonly #running = new Map<string, AbortController>();
  readonly #failure = new AbortController();

  constructor(connection: Connection, cellPath: string, functions: Functions) {
    this.#connection = connection;
    this.#cellPath = cellPath;
    this.#handlers = new Map(
      Object.entries(functions).map(([name, given]) => [name, definitionOf(given).handler]),
    );
  }

  /** Aborted, with the reason, if an answer cannot be delivered. */
  get failed(): AbortSignal {
    return this.#failure.signal;
  }

  handles(name: string): boolean {
    return !!this.#handlers.get(name);
  }

  /** Start to answer a call, unless that has begun or its function has no handler here. */
  begin(call: Schemas["FunctionCall"]): void {
    const handler = this.#handlers.get(call.name);
    if (!handler || this.#begun.has(call.id)) return;
    const controller = new AbortController();
    this.#begun.add(call.id);
    this.#running.set(call.id, controller);
    void this.#answer(call, handler, controller.signal);
  }

  /** Stop working on a call, or on all. A handler that ignores its signal goes on to its end. */
  abandon(id?: string): void {
    for (const [each, controller] of this.#running) if (id === undefined || id === each) controller.abort();
  }

  async #answer(call: Schemas["FunctionCall"], handler: Handler, signal: AbortSignal): Promise<void> {
    let body: Uint8Array;
    try {
      body = valueBody(call.id, await handler(call.arguments, { signal }));
    } catch (error) {
      body = errorBody(call.id, error);
    }
    this.#running.delete(call.id);
    if (signal.aborted) return;
    try {
      await this.#send(body).catch((error) => {
        // A value that the server refuses becomes the call's error.
        if (error instanceof Invalid) return this.#send(errorBody(call.id, error));
        throw error;
      });
    } catch (error) {
      // The code would otherwise wait for this answer until its `function_timeout_s`.
      this.#failure.abort(error);
      this.abandon();
      await this.#connection.postCancel(`${this.#cellPath}/cancel`);
    }
  }

  async #send(bytes: Uint8Array): Promise<void> {
    try {
      await this.#connection.json("POST", `${this.#cellPath}/function-results`, {
        bytes,
        isRepeatable: true,
      });
    } catch (error) {
      // An earlier attempt arrived, or the code has stopped waiting.
      if (!(error instanceof Conflict && error.code === "call_not_pending")) throw error;
    }
  }
}

function valueBody(id: string, value: unknown): Uint8Array {
  // JSON has no undefined, and `stringify` would leave the field out.
  const json = JSON.stringify(value) ?? "null";
  const body = new TextEncoder().encode(`{"id":${JSON.stringify(id)},"wait":false,"value":${json}}`);
  if (body.length <= MAX_BODY_BYTES) return body;
  throw new RangeError(`its result has ${body.length} bytes, and the limit is ${MAX_BODY_BYTES}`);
}

function errorBody(id: string, thrown: unknown): Uint8Array {
  const error = describe(thrown)
    .slice(0, MAX_ERROR_CHARS)
    .replace(/\p{Surrogate}/gu, "?");
  return new TextEncoder().encode(JSON.stringify({ id, error, wait: false }));
}

/** Return an error's name and message. Its stack is not for the sandbox to see. */
function describe(thrown: unknown): string {
  try {
    const { name = "Error", message = thrown } = Object(thrown);
    return `${name}: ${message}`;
  } catch {
    return "Error";
  }
}
