// From what was dropped or chosen to files in a workspace.

import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { bytes, count, unmasked } from "../shared/words.js";
import { ask } from "./dialogs.js";

const MAX_FILES = 1000;
const NAMED_IN_QUESTION = 10;

function refuseTooMany(files) {
  if (files.length > MAX_FILES)
    throw new Error(`That is over ${count(MAX_FILES, "file")}. Upload an archive instead.`);
}

async function gather(entry, found) {
  if (entry.isFile) {
    found.push([
      entry.fullPath.slice(1),
      await new Promise((resolve, reject) => entry.file(resolve, reject)),
    ]);
    return refuseTooMany(found);
  }
  const reader = entry.createReader();
  for (
    let batch;
    (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length;
  ) {
    for (const child of batch) await gather(child, found);
  }
}

/** Pairs of a path and a file. */
export async function droppedFiles({ items }) {
  // They can be read only while the event lasts. What is not dragged from a disk has no entry.
  const dropped = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  for (const [entry, file] of dropped) {
    if (entry?.isDirectory) await gather(entry, found);
    else found.push([file.name, file]);
  }
  return found;
}

async function existing(api, route, names) {
  const taken = new Set();
  for (const prefix of new Set(names.map((name) => name.slice(0, name.lastIndexOf("/") + 1)))) {
    const entries = await api.getAll(route + path`/files?path=${prefix}`).catch((error) => {
      if (error.code === "file_not_found") return [];
      throw error;
    });
    for (const { name } of entries) taken.add(prefix + name);
  }
  return names.filter((name) => taken.has(name));
}

export async function uploadAll(api, route, files, report) {
  refuseTooMany(files);
  const taken = await existing(
    api,
    route,
    files.map(([name]) => name),
  );
  const body = h("pre", {}, taken.slice(0, NAMED_IN_QUESTION).map(unmasked).join("\n"));
  const question = {
    title: `Replace ${count(taken.length, "file")}?`,
    body,
    verb: "Replace",
    isDangerous: true,
  };
  if (taken.length && !(await ask({ ...question, submit: () => true }))) return;
  for (const [index, [name, file]] of files.entries()) {
    report(`Uploading ${unmasked(name)} (${bytes(file.size)}), ${index + 1} of ${files.length}…`);
    await api
      .request("PUT", route + path`/files/${name}`, file, { "Content-Type": "application/octet-stream" })
      .catch((error) => {
        throw new Error(
          `The upload stopped at ${unmasked(name)}, after ${count(index, "file")}. ${explain(error)}`,
        );
      });
  }
}
