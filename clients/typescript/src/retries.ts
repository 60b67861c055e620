/** The rules for whether a failed request is sent again, and when. They are the Python SDK's. */

import { NoConnection, RequestError } from "./errors.js";

const FIRST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 2000;
// An attempt that lasted this long was being served, as a long cell is until Node.js gives up on it.
const SERVED_AFTER_MS = 30_000;
const NEVER_ARRIVED = ["unreachable", "node_unreachable", "node_draining"];

/** Return whether the server may have acted on the request that failed with `error`. */
export function mayHaveRun(error: RequestError): boolean {
  return error.status !== 429 && !NEVER_ARRIVED.includes(error.code);
}

/** Return whether sending a request again after `error` is safe, and might succeed. */
export function isWorthRetrying(error: unknown, isRepeatable: boolean): error is RequestError {
  if (!(error instanceof RequestError) || error.retry_after_s === undefined) return false;
  // After a lost sandbox a retry would succeed in an empty one, and hide the loss.
  return !mayHaveRun(error) || (isRepeatable && error.code !== "sandbox_lost");
}

/** Exponential backoff with jitter and a time limit, for one request or stream. */
export class Backoff {
  readonly #limitMs: number;
  #pauseMs = FIRST_PAUSE_MS;
  #deadline: number | undefined;
  #attemptedAt = performance.now();

  constructor(limitS: number) {
    this.#limitMs = limitS * 1000;
  }

  /** Go back to the shortest pause and the full time limit, after progress. */
  reset(): void {
    this.#pauseMs = FIRST_PAUSE_MS;
    this.#deadline = undefined;
    this.#attemptedAt = performance.now();
  }

  /** Sleep until the next attempt, or throw `error` if the time is up. */
  async pauseAfter(error: RequestError, signal: AbortSignal | undefined): Promise<void> {
    if (performance.now() - this.#attemptedAt > SERVED_AFTER_MS) this.reset();
    this.#deadline ??= performance.now() + this.#limitMs;
    const leftMs = this.#deadline - performance.now();
    if (leftMs <= 0) throw error;
    const isDown = error instanceof NoConnection || error.code === "shutting_down";
    const pauseMs = isDown ? this.#pauseMs : Math.max(this.#pauseMs, (error.retry_after_s ?? 0) * 1000);
    await sleep(Math.min(leftMs, pauseMs * (1 + Math.random() / 2)), signal);
    this.#pauseMs = Math.min(2 * this.#pauseMs, LONGEST_PAUSE_MS);
    this.#attemptedAt = performance.now();
  }
}

function sleep(ms: number, signal: AbortSignal | undefined): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => {
      clearTimeout(timer);
      reject(signal?.reason);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve();
    }, ms);
    signal?.addEventListener("abort", abort, { once: true });
  });
}
