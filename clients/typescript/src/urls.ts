/** The server's URL and token, and the parts of a request's URL. */

import { Invalid, SetupError } from "./errors.js";

const LOCAL_URL = "http://127.0.0.1:8888";

export type Query = Record<string, string | number | boolean | null | undefined>;

function fromEnvironment(name: string): string | undefined {
  return (globalThis as { process?: { env?: Record<string, string | undefined> } }).process?.env?.[name];
}

/** Return the server's URL: as given, else from the environment, else the local server's. */
export function serverUrl(given: string | undefined): string {
  const text = (given || fromEnvironment("CELLBLOCK_URL"))?.trim() || LOCAL_URL;
  try {
    const url = text.startsWith("/")
      ? new URL(text, location.href)
      : new URL(text.includes("://") ? text : `http://${text}`);
    if (/^https?:$/.test(url.protocol) && !(url.search || url.hash || url.username || url.password)) {
      return url.origin + url.pathname.replace(/\/+$/, "");
    }
  } catch {
    // It gets the same message as any other bad URL.
  }
  throw new SetupError(`The server's URL must look like ${LOCAL_URL}, with any base path.`);
}

/** Return the token: as given, or else from the environment. */
export function serverToken(given: string | undefined): string {
  // An empty token is a mistake, and the environment's may have far more rights.
  const token = (given ?? fromEnvironment("CELLBLOCK_TOKEN"))?.trim();
  if (token && /^[ -~]+$/.test(token)) return token;
  throw new SetupError(
    "No token. Pass `token`, or set CELLBLOCK_TOKEN to the one that `cellblock serve` printed.",
  );
}

/** Encode a name, an id or a file's path as one segment of a URL's path. */
export function segment(text: string, code = "invalid_request"): string {
  // fetch resolves dots however they are encoded, so that deleting the file ".." would aim at its session.
  if (!["", ".", ".."].includes(text) && !/\p{Surrogate}/u.test(text)) return encodeURIComponent(text);
  throw new Invalid(code, `${JSON.stringify(text)} cannot be a name or a path here.`);
}

/** Return a query string with its question mark, or nothing if no value is set. */
export function queryString(query: Query = {}): string {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value == null ? [] : [[name, `${value}`]]));
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}
