// The server's projects.

import { projectLabel } from "../app/projects.js";
import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { count } from "../shared/words.js";
import { dangerButton, formButton, input, table, when } from "./parts.js";

function summary({ egress, tcp, deny, approve, judge, mask, trace, alerts }) {
  const [network, guards] = [egress.length + tcp.length, deny.length + approve.length + Boolean(judge)];
  return [
    network ? count(network, "network rule") : "no network",
    guards && count(guards, "guard"),
    mask.length && "masks",
    trace && "trace",
    alerts.length && count(alerts.length, "webhook"),
  ]
    .filter(Boolean)
    .join(", ");
}

export function projectsPage(context) {
  const { api, projects } = context;
  const policyLink = ({ id, policy }) =>
    h("a", { href: "#/admin/policy", onclick: () => projects.choose(id) }, summary(policy));
  const remove = ({ id, org, name }) =>
    dangerButton(
      context,
      "Delete",
      projectLabel(id, org, name),
      "Its tokens, secrets and images go too. Its audit records and usage stay.",
      () => api.request("DELETE", path`v1/projects/${id}`),
    );
  const list = table("Projects", {
    Name: ({ name }) => name,
    Organisation: ({ org }) => org,
    Policy: policyLink,
    Id: ({ id }) => h("code", {}, id),
    Created: ({ id, created_at }) => (id === "default" ? null : when(created_at)),
    Actions: (project) => project.id !== "default" && remove(project),
  });
  const create = formButton(context, "New project", ".primary", () => ({
    title: "New project",
    verb: "Create",
    body: [input("Organisation", "org", { required: true }), input("Name", "name", { required: true })],
    submit: ({ org, name }) => api.post("v1/projects", { org: org.trim(), name: name.trim() }),
  }));
  return {
    about: "Each project has its own sessions, tokens, secrets and policy, and sees nothing of another's.",
    tools: create,
    body: list.element,
    refresh: async () => list.draw(await api.getAll("v1/projects?limit=1000")),
  };
}
