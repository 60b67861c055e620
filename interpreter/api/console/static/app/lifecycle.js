// The dialogs that make and end sessions.

import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { ask, field } from "./dialogs.js";
import { sessionLink, sessionTitle } from "./sessions.js";

const LIMITS = {
  memory_mb: "Memory, MB",
  cpus: "CPUs",
  disk_mb: "Files, MB",
  execution_timeout_s: "Seconds a cell",
};

const nameField = () => field("Name", h("input", { name: "name", placeholder: "Optional", maxlength: 128 }));

function open(context, session) {
  if (!session) return;
  location.hash = sessionLink(session.id);
  context.refresh();
}

export async function createSession(context) {
  const { items: images } = await context.api.get("v1/images");
  const options = images.map(({ name, is_default }) => h("option", { selected: is_default }, name));
  const limit = ([name, label]) =>
    field(label, h("input", { name, type: "number", step: "any", placeholder: "Default" }));
  const body = [
    nameField(),
    field("Image", h("select", { name: "image" }, options)),
    h("div.pairs", {}, Object.entries(LIMITS).map(limit)),
  ];
  const submit = ({ name, image, ...typed }) => {
    const limits = Object.entries(typed).flatMap(([key, value]) => (value ? [[key, Number(value)]] : []));
    return context.api.post("v1/sessions", {
      name: name.trim() || null,
      image,
      limits: Object.fromEntries(limits),
    });
  };
  open(context, await ask({ title: "New session", body, verb: "Create", submit }));
}

export async function forkSession(context, session) {
  const body = [
    h("p", {}, "The copy has the same variables, processes and files. The original goes on."),
    nameField(),
  ];
  const submit = ({ name }) =>
    context.api.post(path`v1/sessions/${session.id}/fork`, { name: name.trim() || null });
  open(context, await ask({ title: `Fork ${sessionTitle(session)}`, body, verb: "Fork", submit }));
}

export async function restartKernel({ api }, session) {
  const body = h("p", {}, "Its variables will be lost, and queued cells cancelled. Files stay.");
  const submit = () => api.post(path`v1/sessions/${session.id}/restart`);
  await ask({ title: "Restart the kernel?", body, verb: "Restart", isDangerous: true, submit });
}

export async function deleteSession(context, session) {
  const body = h("p", {}, "Its variables, files and transcript will be lost. Its audit records stay.");
  const submit = () => context.api.request("DELETE", path`v1/sessions/${session.id}`);
  if (
    await ask({ title: `Delete ${sessionTitle(session)}?`, body, verb: "Delete", isDangerous: true, submit })
  ) {
    location.hash = "#/";
    context.refresh();
  }
}
