// The workspace, a folder at a time.

import { path } from "../shared/api.js";
import { button, download, fill, h, keyedList, onChange } from "../shared/dom.js";
import { bytes, unmasked } from "../shared/words.js";
import { action, complain } from "./alerts.js";
import { ask } from "./dialogs.js";
import { droppedFiles, uploadAll } from "./uploads.js";

const LINK_TTL_S = 60;

export function filesPanel({ api, may }, view) {
  let folder = [];
  const inFolder = (name) => [...folder, name].join("/");
  const crumbs = h("div.crumbs.grow");
  const progress = h("p.note", { role: "status", hidden: true });
  const rows = h("ul.files");
  const remark = h("p.empty");

  function enter(parts) {
    folder = parts;
    element.parentElement.focus();
    view.refreshPanel();
  }

  /** By a signed link, so that the browser streams it to the disk. */
  async function save(file, name, archive = false) {
    const { url } = await api.post(`${view.route}/links`, { path: file, archive, ttl_s: LINK_TTL_S });
    // The server may not know the address by which this page reaches it.
    download(api.url(url.slice(url.lastIndexOf("v1/links/"))), name);
  }

  const saveFolder = (parts) => save(parts.join("/"), `${parts.at(-1) ?? "workspace"}.zip`, true);

  async function remove(file, isFolder) {
    const submit = () => api.request("DELETE", view.route + path`/files/${file}?recursive=${isFolder}`);
    const body = isFolder && h("p", {}, "All the files and folders in it will be deleted too.");
    await ask({ title: `Delete ${unmasked(file)}?`, body, verb: "Delete", isDangerous: true, submit });
    view.refreshPanel();
  }

  function row({ name, type, parts }) {
    const [shown, file, size] = [unmasked(name), parts.join("/"), h("small")];
    const isFolder = type === "directory";
    const open = isFolder
      ? button(`${shown}/`, () => enter(parts), ".name.folder")
      : action(shown, () => save(file, name), ".name", { title: "Download" });
    const zip =
      isFolder && action("zip", () => saveFolder(parts), ".plain", { "aria-label": `Download ${shown} as a zip` });
    const bin =
      may("run") && action("×", () => remove(file, isFolder), ".plain", { "aria-label": `Delete ${shown}` });
    const update = (entry) => fill(size, type === "file" && bytes(entry.size));
    return { element: h("li", {}, open, size, zip, bin), update };
  }

  const drawRows = keyedList(rows, row, ({ type, parts }) => `${type} ${parts.join("/")}`);
  const drawCrumbs = onChange((parts) => {
    const crumb = (name, depth) => button(unmasked(name), () => enter(parts.slice(0, depth)), ".link");
    fill(crumbs, ["workspace", ...parts].map(crumb));
  });

  async function refresh() {
    const shown = folder;
    drawCrumbs(shown);
    const { items, next } = await api.get(view.route + path`/files?wake=false&path=${shown.join("/")}`);
    items.sort((a, b) => (b.type === "directory") - (a.type === "directory"));
    drawRows(items.map((entry) => ({ ...entry, parts: [...shown, entry.name] })));
    const hint = may("run") ? "Drop files or folders here to upload them." : items.length ? "" : "No files";
    fill(remark, next ? `Only the first ${items.length.toLocaleString("en")} are listed.` : hint);
  }

  async function upload(gathering) {
    try {
      const files = (await gathering).map(([name, file]) => [inFolder(name), file]);
      await uploadAll(api, view.route, files, (text) => (fill(progress, text).hidden = false));
    } catch (error) {
      complain(error);
    }
    progress.hidden = true;
    view.refreshPanel();
  }

  function takeDropsOn(target, onDrop) {
    target.ondragenter = target.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      target.classList.add("dropping");
    };
    target.ondragleave = ({ relatedTarget }) => {
      if (!target.contains(relatedTarget)) target.classList.remove("dropping");
    };
    target.ondrop = (event) => {
      target.classList.remove("dropping");
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      onDrop();
      upload(droppedFiles(event.dataTransfer));
    };
  }

  const onchange = () => {
    upload(Array.from(chooser.files, (file) => [file.name, file]));
    chooser.value = "";
  };
  const chooser = h("input", { type: "file", multiple: true, hidden: true, onchange });
  const zipAll = action("Zip", () => saveFolder(folder), "", { "aria-label": "Download this folder as a zip" });
  const uploading = may("run") && [chooser, button("Upload", () => chooser.click())];
  const tools = h("div.row", {}, crumbs, zipAll, uploading);
  const element = h("div.stack", {}, tools, progress, rows, remark);
  return { element, refresh, takeDropsOn };
}
