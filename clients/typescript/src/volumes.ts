/** The calls on one volume. */

import type { Connection } from "./connection.js";
import { unlessGone } from "./errors.js";
import { FileTree } from "./files.js";
import type { Abortable, VolumeInfo } from "./types.js";
import { segment } from "./urls.js";

/** A handle to a volume: files on the server's disk, which sessions mount at /mnt/volumes/NAME. */
export class Volume {
  readonly id: string;
  readonly name: string;
  readonly files: FileTree;
  readonly #connection: Connection;
  readonly #path: string;

  /** @internal */
  constructor(connection: Connection, found: VolumeInfo) {
    this.id = found.id;
    this.name = found.name;
    this.#connection = connection;
    this.#path = `/v1/volumes/${segment(found.id)}`;
    this.files = new FileTree(connection, this.#path);
  }

  /** Return the volume's size, and how much of it is used. */
  info({ signal }: Abortable = {}): Promise<VolumeInfo> {
    return this.#connection.json("GET", this.#path, { signal });
  }

  /** Delete the volume with its files. No open session may have it. It is no error if it is gone. */
  delete({ signal }: Abortable = {}): Promise<void> {
    return unlessGone(this.#connection.json("DELETE", this.#path, { isRepeatable: true, signal }));
  }
}
