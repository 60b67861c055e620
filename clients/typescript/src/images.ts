/** The calls on images. Those that change any need an admin's or the operator's token. */

import type { InProject } from "./client.js";
import type { Connection } from "./connection.js";
import { unlessGone } from "./errors.js";
import type { ImageInfo, Options } from "./types.js";
import { segment } from "./urls.js";

export type PullOptions = Options<"PullRequest", "name" | "source"> & InProject;

export interface UploadOptions extends InProject {
  /** The path of the image's Python. By default it is looked for. */
  python?: string;
}

/** The server's images and the project's own, at `client.images`. */
export class Images {
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Pull an image from a registry, and return it once it is ready. With `wait: false`, follow it by `get`. */
  pull(
    name: string,
    source: string,
    { signal, project_id, ...options }: PullOptions = {},
  ): Promise<ImageInfo> {
    // A request that is sent again joins the pull that the first one started.
    const call = { json: { name, source, ...options }, query: { project_id }, isRepeatable: true, signal };
    return this.#connection.json("POST", "/v1/images", call);
  }

  /** Upload a `docker save`, OCI or root-filesystem archive, and return the ready image. A `Blob` is streamed. */
  upload(
    name: string,
    archive: Blob | Uint8Array,
    { signal, ...query }: UploadOptions = {},
  ): Promise<ImageInfo> {
    return this.#connection.json("PUT", pathOf(name), { bytes: archive, query, isRepeatable: true, signal });
  }

  /** Return an image, with the progress or the error of its import, or throw `NotFound`. */
  get(name: string, { signal, ...query }: InProject = {}): Promise<ImageInfo> {
    return this.#connection.json("GET", pathOf(name), { query, signal });
  }

  /** List the images by name, with those that are being imported. */
  list({ signal, ...query }: InProject = {}): Promise<ImageInfo[]> {
    return this.#connection.allPages("/v1/images", { query, signal });
  }

  /** Delete a project's image, or stop its import. Its sessions keep it. It is no error if it is gone. */
  delete(name: string, { signal, ...query }: InProject = {}): Promise<void> {
    return unlessGone(this.#connection.json("DELETE", pathOf(name), { query, isRepeatable: true, signal }));
  }
}

function pathOf(name: string): string {
  return `/v1/images/${segment(name)}`;
}
