// A project's tokens, or a user's own.

import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { choice, dangerButton, formButton, input, showCredential, table, when } from "./parts.js";

const DAY_S = 24 * 3600;
// What each role needs of whoever makes a token with it.
const NEEDS = { runner: "run", viewer: "read", approver: "approve", admin: "administer" };

function newTokenForm({ api, may, identity, project }) {
  const roles = Object.keys(NEEDS).filter((role) => may(NEEDS[role]));
  const lifetimes = [30, 1, 7, 90, 365].map((days) => [days * DAY_S, days === 1 ? "A day" : `${days} days`]);
  const whose = [
    ["own", "Me: it ends when I leave"],
    ["project", "The project: it stays"],
  ];
  return {
    title: "New token",
    verb: "Create",
    body: [
      input("Name", "name", { required: true, maxlength: 128, placeholder: "Who or what it is for" }),
      choice(
        "Role",
        "role",
        roles.map((role) => [role, role]),
      ),
      choice("Lasts", "ttl_s", [...lifetimes, ["", "Until it is revoked"]]),
      Boolean(identity.user) && may("administer") && choice("Belongs to", "whose", whose),
    ],
    submit: ({ name, role, ttl_s, whose }) =>
      api.post("v1/tokens", {
        project_id: project,
        name: name.trim(),
        role,
        ttl_s: Number(ttl_s) || null,
        personal: whose !== "project",
      }),
  };
}

export function tokensPage(context) {
  const { api, may, project, projects } = context;
  const nameOf = ({ name, is_sign_in, id }) => name ?? (is_sign_in ? "A sign-in" : id.slice(0, 8));
  const revoke = (token) =>
    dangerButton(
      context,
      "Revoke",
      nameOf(token),
      "Whatever uses it is cut off at once. Code that it started goes on.",
      () => api.request("DELETE", path`v1/tokens/${token.id}`),
    );
  const list = table(
    "Tokens",
    {
      Name: nameOf,
      Role: ({ role, is_sign_in }) => (is_sign_in ? "all the user's" : role),
      User: ({ user }) => user?.name,
      Session: ({ session_id }) =>
        session_id && h("a", { href: `#/sessions/${session_id}` }, session_id.slice(0, 8)),
      Created: ({ created_at }) => when(created_at),
      Expires: ({ expires_at }) => when(expires_at) ?? "never",
      Actions: revoke,
    },
    "No tokens",
  );
  const show = ({ token }) =>
    showCredential("The new token", "Copy it now. It cannot be shown again.", token);
  const whose = may("administer") ? "The tokens of" : "Your own tokens for";
  return {
    about: `${whose} ${projects.nameOf(project)}, for scripts, notebooks and chats.`,
    tools: formButton(context, "New token", ".primary", () => newTokenForm(context), show),
    body: list.element,
    refresh: async () => list.draw(await api.getAll(path`v1/tokens?limit=1000&project_id=${project}`)),
  };
}
