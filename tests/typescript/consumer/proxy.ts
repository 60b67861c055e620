/** A TCP proxy on loopback, which breaks the connections that a test tells it to. */

import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

export class BreakingProxy implements AsyncDisposable {
  url = "";
  /** All that clients have sent. */
  sent = "";
  breaks = 0;
  /** Given a piece of a reply, returns how many of its bytes to pass before hanging up, or else nothing. */
  breakAt: (piece: Buffer) => number | undefined = () => undefined;
  readonly #sockets = new Set<Socket>();
  readonly #server = createServer((near) => this.#serve(near));
  #target = 0;

  static async to(url: string): Promise<BreakingProxy> {
    const proxy = new BreakingProxy();
    proxy.#target = Number(new URL(url).port);
    await proxy.listen();
    return proxy;
  }

  /** Take connections, on the same port as before if there was one. */
  async listen(): Promise<void> {
    await once(this.#server.listen(this.url ? Number(new URL(this.url).port) : 0, "127.0.0.1"), "listening");
    this.url = `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
  }

  /** Lose the next reply that has this text, after the server has done the work. */
  loseReply(text = "HTTP/1.1"): void {
    const before = this.breaks;
    this.breakAt = (piece) => (this.breaks === before && piece.includes(text) ? 0 : undefined);
  }

  /** End all connections and take no more, as a server that is down does. */
  async refuse(): Promise<void> {
    for (const socket of this.#sockets) socket.destroy();
    await new Promise((resolve) => this.#server.close(resolve));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.refuse();
  }

  #serve(near: Socket): void {
    const far = connect(this.#target, "127.0.0.1");
    for (const socket of [near, far]) {
      this.#sockets.add(socket.setNoDelay());
      socket.on("error", () => {});
    }
    near.on("close", () => far.destroy()).pipe(far);
    near.on("data", (piece) => {
      this.sent += piece.toString("latin1");
    });
    far.on("close", () => near.end());
    far.on("data", (piece) => {
      const passed = this.breakAt(piece);
      near.write(piece.subarray(0, passed));
      if (passed === undefined) return;
      this.breaks++;
      far.destroy();
    });
  }
}
