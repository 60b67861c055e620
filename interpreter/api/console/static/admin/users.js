// The users who have signed in.

import { action } from "../app/alerts.js";
import { projectLabel } from "../app/projects.js";
import { path } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { dangerButton, mark, table, when } from "./parts.js";

const SHOWN = 500;

function state({ removed_at, projects, is_operator }) {
  if (removed_at) return mark("removed", "bad");
  return projects.length || is_operator ? mark("active", "good") : mark("no access", "quiet");
}

function roles({ projects, is_operator }) {
  const own = projects.map(
    (each) => `${projectLabel(each.project_id, each.org, each.project_name)}: ${each.roles.join(", ")}`,
  );
  return [is_operator && "operator", ...own].filter(Boolean).join("; ") || null;
}

export function usersPage(context) {
  const { api, may, identity, refreshPage } = context;
  let users = [];
  const restore = ({ id, name }) =>
    action("Restore", () => api.post(path`v1/users/${id}/restore`).then(refreshPage), ".link", {
      "aria-label": `Restore ${name}`,
    });
  const remove = ({ id, name }) =>
    dangerButton(
      context,
      "Remove",
      name,
      "They are shut out at once, whatever their provider says, and their own tokens end. Their sessions stay.",
      () => api.request("DELETE", path`v1/users/${id}`),
    );
  const list = table(
    "Users",
    {
      Name: ({ name }) => name,
      State: state,
      Roles: roles,
      "Last confirmed": ({ confirmed_at }) => when(confirmed_at),
      Actions: (user) =>
        may("operate") && user.id !== identity.user?.id && (user.removed_at ? restore : remove)(user),
    },
    "No such user has signed in.",
  );
  const more = h(
    "p.empty",
    { hidden: true },
    `Only the first ${SHOWN} are shown. Type a name to find others.`,
  );
  const filter = h("input", {
    type: "search",
    placeholder: "Name",
    "aria-label": "Find a user",
    oninput: draw,
  });

  function draw() {
    const found = users.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    list.draw(found.slice(0, SHOWN));
    more.hidden = found.length <= SHOWN;
  }

  async function refresh() {
    users = (await api.getAll("v1/users?limit=1000")).sort((a, b) => a.name.localeCompare(b.name));
    draw();
  }
  const about =
    "A user is listed once they have signed in. Their groups at the provider give them their roles.";
  return { about, tools: filter, body: h("div.stack", {}, list.element, more), refresh };
}
