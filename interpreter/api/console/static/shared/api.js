// The native API, for one token.

const SERVER = new URL("../..", import.meta.url);

class ApiError extends Error {
  /** A status of 0 stands for no answer. */
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** A template tag that keeps each value to one part of a URL. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export class Api {
  constructor(token) {
    this.token = token;
  }

  url(route) {
    return new URL(route, SERVER);
  }

  async request(method, route, body, type = "application/json") {
    if (/[^ -~]/.test(this.token)) {
      throw new ApiError(401, { code: "token_invalid", message: "A token has only ASCII characters." });
    }
    const headers = { Authorization: `Bearer ${this.token}`, ...(body && { "Content-Type": type }) };
    const response = await fetch(this.url(route), { method, headers, body }).catch(() => {
      const isOwn = SERVER.origin === location.origin;
      const message = `The server cannot be reached${isOwn ? "" : `, or lacks ${location.origin} in cors_origins`}.`;
      throw new ApiError(0, { code: "unreachable", message });
    });
    if (response.ok) return response;
    // A proxy's error is not in our format.
    const { error } = await response.json().catch(() => ({}));
    throw new ApiError(response.status, error ?? { message: `The server answered ${response.status}.` });
  }

  async get(route) {
    return (await this.request("GET", route)).json();
  }

  async post(route, body = {}) {
    return (await this.request("POST", route, JSON.stringify(body))).json();
  }

  socket(route) {
    const token = encodeURIComponent(this.token).replaceAll("(", "%28").replaceAll(")", "%29");
    return new WebSocket(this.url(route).href.replace(/^http/, "ws"), [
      "cellblock",
      `cellblock.token.${token}`,
    ]);
  }
}
