/** The errors that the SDK throws, and their translation from a server's replies. */

/** A client that was given no usable URL or token. */
export class SetupError extends Error {
  override name = "SetupError";
}

interface Details {
  status?: number;
  retry_after_s?: number | undefined;
  cause?: unknown;
}

/** A request that was refused or got no answer. `code` is stable, and the message says what to do next. */
export class RequestError extends Error {
  static readonly status: number = 400;
  override name = "RequestError";
  readonly code: string;
  readonly status: number;
  /** How long to wait before trying again. Undefined if waiting will not help. */
  readonly retry_after_s: number | undefined;

  constructor(code: string, message: string, details: Details = {}) {
    super(message, "cause" in details ? { cause: details.cause } : {});
    this.code = code;
    this.status = details.status ?? new.target.status;
    this.retry_after_s = details.retry_after_s;
  }
}

/** A request that is malformed, or has a bad value. */
export class Invalid extends RequestError {
  static override readonly status = 400;
  override name = "Invalid";
}

/** A token that is missing, wrong, expired or revoked. */
export class Unauthorized extends RequestError {
  static override readonly status = 401;
  override name = "Unauthorized";
}

/** A request that the caller is not allowed to make. */
export class Forbidden extends RequestError {
  static override readonly status = 403;
  override name = "Forbidden";
}

/** A resource that does not exist, or that the caller cannot see. */
export class NotFound extends RequestError {
  static override readonly status = 404;
  override name = "NotFound";
}

/** A request that does not fit the resource's present state. */
export class Conflict extends RequestError {
  static override readonly status = 409;
  override name = "Conflict";
}

/** A resource that has ended, such as a closed session or an expired link. */
export class Gone extends RequestError {
  static override readonly status = 410;
  override name = "Gone";
}

/** A request or a file that is over a size limit. */
export class TooLarge extends RequestError {
  static override readonly status = 413;
  override name = "TooLarge";
}

/** A rate limit, quota or capacity that has been reached. */
export class TooMany extends RequestError {
  static override readonly status = 429;
  override name = "TooMany";
}

/** A feature that this server or its backend does not have. */
export class Unsupported extends RequestError {
  static override readonly status = 501;
  override name = "Unsupported";
}

/** A service in a sandbox that could not be reached, or did not answer properly. */
export class BadGateway extends RequestError {
  static override readonly status = 502;
  override name = "BadGateway";
}

/** A server or a sandbox that cannot serve the request at present. */
export class Unavailable extends RequestError {
  static override readonly status = 503;
  override name = "Unavailable";
}

/** A disk or a storage allowance that has no room left. */
export class StorageFull extends RequestError {
  static override readonly status = 507;
  override name = "StorageFull";
}

/** A server that could not be reached, or did not come back. */
export class NoConnection extends Unavailable {
  override name = "NoConnection";
}

const CLASSES = [
  Invalid,
  Unauthorized,
  Forbidden,
  NotFound,
  Conflict,
  Gone,
  TooLarge,
  TooMany,
  Unsupported,
  BadGateway,
  Unavailable,
  StorageFull,
];
const PROXY_FAILURES = [502, 503, 504];

/** Return the error for a reply that is not in Cellblock's format. */
export function unexpectedReply(status: number): RequestError {
  if (PROXY_FAILURES.includes(status)) {
    const message = `A proxy answered HTTP ${status} for the server.`;
    return new NoConnection("no_connection", message, { retry_after_s: 0 });
  }
  // A browser hides a redirect's status.
  const what = status === 0 ? "A redirect" : `HTTP ${status}`;
  return new RequestError("unexpected_reply", `${what}, and not from Cellblock. Check the URL.`, { status });
}

/** Return the typed error that an error reply stands for. */
export function errorFromReply(body: string, status: number, retryAfter: string | null): RequestError {
  let code: unknown;
  let message: unknown;
  try {
    ({ code, message } = JSON.parse(body).error);
  } catch {
    return unexpectedReply(status);
  }
  if (typeof code !== "string" || typeof message !== "string") return unexpectedReply(status);
  const Class = CLASSES.find((each) => each.status === status) ?? RequestError;
  const retry_after_s = /^\d+$/.test(retryAfter ?? "") ? Number(retryAfter) : undefined;
  return new Class(code, message, { status, retry_after_s });
}

/** Wait for a deletion. It is no error if the thing is gone already. */
export async function unlessGone(deletion: Promise<unknown>): Promise<void> {
  try {
    await deletion;
  } catch (error) {
    if (!(error instanceof NotFound)) throw error;
  }
}
