/** The calls for the files of a session or a volume. */

import type { Connection } from "./connection.js";
import { TooLarge } from "./errors.js";
import type { Abortable, FileEntry, Link, Options } from "./types.js";
import { segment } from "./urls.js";

export interface ReadOptions extends Abortable {
  /** Throw `TooLarge` instead of reading a file that has more bytes. */
  max_bytes?: number;
}

/** The calls that a session's files share with a volume's. */
export class FileTree {
  /** @internal */
  protected readonly connection: Connection;
  /** @internal */
  protected readonly ownerPath: string;

  /** @internal */
  constructor(connection: Connection, ownerPath: string) {
    this.connection = connection;
    this.ownerPath = ownerPath;
  }

  #url(path: string): string {
    return `${this.ownerPath}/files/${segment(path, "invalid_path")}`;
  }

  /** Write a file, creating its folders as needed. Text is written as UTF-8, and a `Blob` is streamed. */
  async write(
    path: string,
    content: string | Uint8Array | ArrayBuffer | Blob,
    { signal }: Abortable = {},
  ): Promise<FileEntry> {
    const bytes = content instanceof Blob ? content : new Blob([content as BlobPart]);
    return this.connection.json("PUT", this.#url(path), { bytes, isRepeatable: true, signal });
  }

  /** Return a file's bytes. */
  async read(
    path: string,
    { max_bytes = Infinity, signal }: ReadOptions = {},
  ): Promise<Uint8Array<ArrayBuffer>> {
    return this.connection.request("GET", this.#url(path), { signal }, async (response) => {
      const tooLarge = () =>
        new TooLarge(
          "file_too_large",
          `${JSON.stringify(path)} has more than max_bytes, which is ${max_bytes}.`,
        );
      if (Number(response.headers.get("Content-Length")) > max_bytes) {
        await response.body?.cancel();
        throw tooLarge();
      }
      const bytes = new Uint8Array(await response.arrayBuffer());
      // A proxy that compresses gives no true length beforehand.
      if (bytes.length > max_bytes) throw tooLarge();
      return bytes;
    });
  }

  /** Return a file's text, as UTF-8 with any byte order mark dropped. */
  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return new TextDecoder().decode(await this.read(path, options));
  }

  /** Return a file as a stream, which fails with `NoConnection` if it breaks off. */
  async download(path: string, { signal }: Abortable = {}): Promise<ReadableStream<Uint8Array>> {
    return this.connection.download(this.#url(path), { signal });
  }

  /** Return a folder, by default the top, as the stream of a zip. */
  downloadFolder(path = "", { signal }: Abortable = {}): Promise<ReadableStream<Uint8Array>> {
    return this.connection.download(`${this.ownerPath}/archive`, { query: { path }, signal });
  }

  /** List a folder, by default the top. */
  list(path = "", { signal }: Abortable = {}): Promise<FileEntry[]> {
    return this.connection.allPages(`${this.ownerPath}/files`, { query: { path }, signal });
  }

  /** Delete a file, a symbolic link or a folder. That must be empty, unless `recursive`. */
  async delete(path: string, { recursive, signal }: Abortable & { recursive?: boolean } = {}): Promise<void> {
    await this.connection.json("DELETE", this.#url(path), { query: { recursive }, signal });
  }
}

/** A session's files. A path is relative to /workspace, or absolute. */
export class Files extends FileTree {
  /** Create a URL that downloads a file, or with `archive` a folder, with no token until it expires. */
  link(path: string, { signal, ...options }: Options<"LinkRequest", "path"> = {}): Promise<Link> {
    const call = { json: { ...options, path }, isRepeatable: true, signal };
    return this.connection.json("POST", `${this.ownerPath}/links`, call);
  }
}
