/** A project's images. pytest provides an archive and a registry. */

import { openAsBlob } from "node:fs";
import { type Client, Invalid, NotFound } from "cellblock";
import { equal, failure, includes } from "./checks.js";

export async function pullAndUpload({ images }: Client) {
  const { ARCHIVE = "", SOURCE = "" } = process.env;
  const uploaded = await images.upload("uploaded", await openAsBlob(ARCHIVE));
  const pulled = await images.pull("pulled", SOURCE, { project_id: "default" });
  equal([pulled.source, pulled.digest], [SOURCE, uploaded.digest]);
  equal(await images.get("pulled"), pulled);
  await images.delete("uploaded");
  await images.delete("uploaded");
  equal(
    (await images.list()).map(({ name }) => name),
    ["default", "pulled"],
  );
  await failure(images.pull("other", `${SOURCE}-unknown`), NotFound);
  includes((await failure(images.upload("other", new Uint8Array(9)), Invalid)).message, "tar archive");
}
