/** The calls on one batch. */

import type { Connection } from "./connection.js";
import { unlessGone } from "./errors.js";
import { asExecution, type Execution } from "./results.js";
import type { Abortable, BatchInfo, Schemas } from "./types.js";
import { segment } from "./urls.js";

const PAGE_ITEMS = 1000;

/** The result of one run of a batch. */
export type BatchResult = Execution & Pick<Schemas["BatchResult"], "index" | "metadata">;

/** A handle to a batch of runs. The batch goes on whether or not anyone holds one. */
export class Batch {
  readonly id: string;
  readonly #connection: Connection;
  readonly #path: string;

  /** @internal */
  constructor(connection: Connection, found: BatchInfo) {
    this.id = found.id;
    this.#connection = connection;
    this.#path = `/v1/batches/${segment(found.id)}`;
  }

  /** Return the batch's state and counts as they stand, or with `wait` once it has ended. */
  async info({ signal, wait = false }: Abortable & { wait?: boolean } = {}): Promise<BatchInfo> {
    const { items: _items, next: _next, ...info } = await this.#page({ wait, after: "0", limit: 0 }, signal);
    return info;
  }

  /** Yield the results in the order of the runs: once it has ended, or with `wait: false` as they stand. */
  async *results({
    signal,
    wait = true,
  }: Abortable & { wait?: boolean } = {}): AsyncGenerator<BatchResult, void> {
    let after: string | null = "0";
    while (after) {
      const page: Schemas["BatchPage"] = await this.#page({ wait, after, limit: PAGE_ITEMS }, signal);
      for (const item of page.items)
        yield { ...asExecution(item), index: item.index, metadata: item.metadata };
      after = page.next;
    }
  }

  #page(
    query: { wait: boolean; after: string; limit: number },
    signal: AbortSignal | undefined,
  ): Promise<Schemas["BatchPage"]> {
    return this.#connection.json("GET", this.#path, { query, signal });
  }

  /** Stop the batch's runs, and return it once it has ended. Its results so far are kept. */
  cancel({ signal }: Abortable = {}): Promise<BatchInfo> {
    return this.#connection.json("POST", `${this.#path}/cancel`, { isRepeatable: true, signal });
  }

  /** Delete the batch with its results, cancelling it first. It is no error if it is gone. */
  delete({ signal }: Abortable = {}): Promise<void> {
    return unlessGone(this.#connection.json("DELETE", this.#path, { isRepeatable: true, signal }));
  }
}
