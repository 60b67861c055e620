// The dialogs that make, share and end sessions.

import { ApiError, path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { LIMIT_LABELS } from "../shared/errors.js";
import { ask, field } from "./dialogs.js";
import { sessionLink, sessionTitle } from "./sessions.js";

const CREATED = 201;

const nameField = () => field("Name", h("input", { name: "name", placeholder: "Optional", maxlength: 128 }));

function open(context, session) {
  if (!session) return;
  location.hash = sessionLink(session.id);
  context.refresh();
}

export async function createSession(context) {
  const { api, projects } = context;
  const project = projects.chosen();
  const images = (await api.get("v1/images")).items.filter(({ digest }) => digest);
  const options = images.map(({ name, is_default }) => h("option", { selected: is_default }, name));
  const limit = ([name, label]) =>
    field(label, h("input", { name, type: "number", step: "any", placeholder: "Default" }));
  const body = [
    h("small", {}, `In the project ${projects.nameOf(project)}`),
    nameField(),
    field("Image", h("select", { name: "image" }, options)),
    h("div.pairs", {}, Object.entries(LIMIT_LABELS).map(limit)),
  ];
  const submit = async ({ name, image, ...typed }) => {
    const limits = Object.entries(typed).flatMap(([key, value]) => (value ? [[key, Number(value)]] : []));
    const request = { name: name.trim() || null, image, limits: Object.fromEntries(limits) };
    const reply = await api.send(path`v1/sessions?project_id=${project}`, request);
    // The API gives the session that has this name already.
    if (reply.status !== CREATED) throw new ApiError(reply.status, { code: "session_conflict" });
    return reply.json();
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

export async function shareSession({ api }, session) {
  const names = session.shared_with.map(({ name }) => name).join(", ");
  const everyone = h("input", { type: "checkbox", name: "project", checked: session.shared_with_project });
  const body = [
    h(
      "p",
      {},
      "They can see all of it, and do there what their roles allow. The project's admins always can.",
    ),
    field(
      "Users",
      h("input", { name: "users", value: names, placeholder: "Their names, with commas between" }),
    ),
    h("label.row", {}, everyone, "Everyone in the project"),
  ];
  const submit = ({ users, project }) =>
    api.put(path`v1/sessions/${session.id}/sharing`, {
      users: users.split(/[,;]/).flatMap((name) => name.trim() || []),
      project: Boolean(project),
    });
  await ask({ title: `Share ${sessionTitle(session)}`, body, verb: "Share", submit });
}

export async function restartKernel({ api }, session) {
  const body = h("p", {}, "Its variables will be lost, and queued cells cancelled. Files stay.");
  const submit = () => api.post(path`v1/sessions/${session.id}/restart`);
  await ask({ title: "Restart the kernel?", body, verb: "Restart", isDangerous: true, submit });
}

export async function deleteSession({ api }, session) {
  const body = h(
    "p",
    {},
    "Its variables, files and transcript will be lost. Its timeline stays, at this address.",
  );
  const submit = () => api.request("DELETE", path`v1/sessions/${session.id}`);
  await ask({ title: `Delete ${sessionTitle(session)}?`, body, verb: "Delete", isDangerous: true, submit });
}
