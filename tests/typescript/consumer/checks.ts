/** Assertions and small helpers that work in a browser too. */

export const SMALL = { memory_mb: 512, pids: 64, disk_mb: 32 };

export function equal(actual: unknown, expected: unknown): void {
  const [got, wanted] = [JSON.stringify(actual), JSON.stringify(expected)];
  if (got !== wanted) throw new Error(`Expected ${wanted?.slice(0, 2000)}, got ${got?.slice(0, 2000)}`);
}

export function includes(text: string | null | undefined, part: string): void {
  if (!text?.includes(part)) throw new Error(`Expected ${JSON.stringify(part)} in ${JSON.stringify(text)}`);
}

/** Return the error that `work` fails with, which must be of this class. */
export async function failure<E>(work: Promise<unknown>, Class: new (...all: never[]) => E): Promise<E> {
  const outcome = await work.then(
    (value) => `the result ${JSON.stringify(value)}`,
    (error) => error,
  );
  if (outcome instanceof Class) return outcome;
  throw new Error(`Expected ${Class.name}, got ${outcome}`);
}

export async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

/** Wait until `check` holds. pytest has the time limit. */
export async function eventually(check: () => boolean | Promise<boolean>): Promise<void> {
  while (!(await check())) await new Promise((resolve) => setTimeout(resolve, 20));
}
