// The native API, for one token.

const SERVER = new URL("../..", import.meta.url);

export class ApiError extends Error {
  /** A status of 0 stands for no answer. */
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** A template tag that keeps each value to one part of a URL. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Without a token, this is for the console's own files. */
export async function fetchOrThrow(route, options) {
  const response = await fetch(new URL(route, SERVER), options).catch(() => {
    const isOwn = SERVER.origin === location.origin;
    const message = `The server cannot be reached${isOwn ? "" : `, or lacks ${location.origin} in cors_origins`}.`;
    throw new ApiError(0, { code: "unreachable", message });
  });
  if (response.ok) return response;
  // A proxy's error is not in our format.
  const { error } = await response.json().catch(() => ({}));
  if (error?.code) throw new ApiError(response.status, error);
  const code = response.status >= 500 ? "unreachable" : "refused_by_proxy";
  throw new ApiError(response.status, {
    code,
    message: `A proxy answered for the server, with ${response.status}.`,
  });
}

export class Api {
  constructor(token) {
    this.token = token;
  }

  url(route) {
    return new URL(route, SERVER);
  }

  async request(method, route, body, extraHeaders = {}) {
    if (/[^ -~]/.test(this.token)) {
      throw new ApiError(401, { code: "token_invalid", message: "A token has only ASCII characters." });
    }
    const headers = { Authorization: `Bearer ${this.token}`, ...extraHeaders };
    return fetchOrThrow(route, { method, headers, body });
  }

  async get(route) {
    return (await this.request("GET", route)).json();
  }

  /** Every item of a list. */
  async getAll(route) {
    const url = this.url(route);
    const items = [];
    for (;;) {
      const page = await this.get(url);
      items.push(...page.items);
      if (page.next === null) return items;
      url.searchParams.set("after", page.next);
    }
  }

  send(route, body = {}, headers = {}) {
    return this.request("POST", route, JSON.stringify(body), {
      "Content-Type": "application/json",
      ...headers,
    });
  }

  async post(route, body, headers) {
    return (await this.send(route, body, headers)).json();
  }

  async put(route, body) {
    return (
      await this.request("PUT", route, JSON.stringify(body), { "Content-Type": "application/json" })
    ).json();
  }

  socket(route) {
    const token = encodeURIComponent(this.token).replaceAll("(", "%28").replaceAll(")", "%29");
    return new WebSocket(this.url(route).href.replace(/^http/, "ws"), [
      "cellblock",
      `cellblock.token.${token}`,
    ]);
  }
}
