// A project's volumes, and the operator's shared folders.

import { path } from "../shared/api.js";
import { megabytes } from "../shared/words.js";
import { dangerButton, formButton, input, table, when } from "./parts.js";

export function volumesPage(context) {
  const { api, project, projects } = context;
  const used = new Map();
  const remove = ({ id, name }) =>
    dangerButton(context, "Delete", name, "All its files will be lost.", () =>
      api.request("DELETE", path`v1/volumes/${id}`),
    );
  const list = table(
    "Volumes",
    {
      Name: ({ name }) => name,
      Kind: ({ read_only }) => (read_only ? "shared folder" : "volume"),
      "Used#": ({ used_mb }) => (used_mb === null ? null : megabytes(used_mb)),
      "Size#": ({ size_mb }) => size_mb && megabytes(size_mb),
      Created: ({ created_at }) => when(created_at),
      Actions: (volume) => !volume.read_only && remove(volume),
    },
    "No volumes",
  );
  const create = formButton(context, "New volume", ".primary", () => ({
    title: "New volume",
    verb: "Create",
    body: [
      input("Name", "name", { required: true }),
      input("Size, MB", "size_mb", { type: "number", min: 1, placeholder: "Default" }),
    ],
    submit: ({ name, size_mb }) =>
      api.post(path`v1/volumes?project_id=${project}`, {
        name: name.trim(),
        size_mb: Number(size_mb) || null,
      }),
  }));

  /** The list does not say what is used, so each volume is asked once. */
  async function refresh() {
    const volumes = await api.getAll(path`v1/volumes?limit=1000&project_id=${project}`);
    for (const { id } of volumes.filter(({ id, size_mb }) => size_mb && !used.has(id)))
      used.set(id, (await api.get(path`v1/volumes/${id}`).catch(() => ({}))).used_mb);
    list.draw(volumes.map((volume) => ({ ...volume, used_mb: used.get(volume.id) ?? null })));
  }
  const about = `Files that outlast sessions. Everyone in ${projects.nameOf(project)} can mount them.`;
  return { about, tools: create, body: list.element, refresh };
}
