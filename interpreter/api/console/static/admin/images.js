// The images that a project's sessions can start from.

import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { bytes, unmasked } from "../shared/words.js";
import { dangerButton, formButton, input, mark, table } from "./parts.js";

function state({ state, progress, error }) {
  if (state === "failed") return [mark("failed", "bad"), h("small", {}, unmasked(error.message))];
  if (!progress) return mark(state, "good");
  const done = progress.total_bytes
    ? ` ${Math.floor((progress.done_bytes / progress.total_bytes) * 100)}%`
    : "";
  return mark(progress.step + done, "busy");
}

const nameInput = () =>
  input("Name", "name", {
    required: true,
    pattern: "[a-z0-9][a-z0-9._\\-]*",
    title: "Small letters, digits and . _ -",
  });

const pullForm = ({ api, project }) => ({
  title: "Pull an image",
  verb: "Pull",
  body: [
    nameInput(),
    input("Source", "source", { required: true, placeholder: "registry.example.com/team/image:tag" }),
    h(
      "div.pairs",
      {},
      input("User", "username", { placeholder: "Optional", autocomplete: "off" }),
      input("Password", "password", { type: "password", autocomplete: "off" }),
    ),
  ],
  submit: ({ name, source, username, password }) =>
    api.post(path`v1/images?project_id=${project}`, {
      name,
      source: source.trim(),
      credentials: username ? { username, password } : null,
      wait: false,
    }),
});

const uploadForm = ({ api, project }) => ({
  title: "Upload an image",
  verb: "Upload",
  body: [nameInput(), input("An archive, as from docker save", "file", { type: "file", required: true })],
  submit: ({ name, file }) => api.request("PUT", path`v1/images/${name}?project_id=${project}`, file),
});

export function imagesPage(context) {
  const { api, project, projects } = context;
  const remove = ({ name }) =>
    dangerButton(context, "Delete", name, "Sessions and snapshots that have it keep it.", () =>
      api.request("DELETE", path`v1/images/${name}?project_id=${project}`),
    );
  const list = table("Images", {
    Name: ({ name, is_default }) => (is_default && name !== "default" ? `${name} (default)` : name),
    State: state,
    From: ({ project_id, source }) => source ?? (project_id ? "an upload" : "the server"),
    Languages: ({ languages }) => languages.join(", ") || null,
    "Size#": ({ size_bytes }) => size_bytes && bytes(size_bytes),
    Actions: (image) => Boolean(image.project_id) && remove(image),
  });
  return {
    about: `The server's images, and those that only ${projects.nameOf(project)} has.`,
    tools: [
      formButton(context, "Upload", "", () => uploadForm(context)),
      formButton(context, "Pull an image", ".primary", () => pullForm(context)),
    ],
    body: list.element,
    refresh: async () => list.draw(await api.getAll(path`v1/images?limit=1000&project_id=${project}`)),
  };
}
