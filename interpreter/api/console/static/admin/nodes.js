// A cluster's nodes. A single server is its own only node.

import { action } from "../app/alerts.js";
import { path } from "../shared/api.js";
import { dangerButton, mark, table, when } from "./parts.js";

const TONES = { serving: "good", draining: "waiting", dead: "bad" };

export function nodesPage(context) {
  const { api, refreshPage } = context;
  function actions({ name, state, url }) {
    const route = path`v1/nodes/${name}/drain`;
    if (state === "draining")
      return action("Serve again", () => api.request("DELETE", route).then(refreshPage), ".link", {
        "aria-label": `Serve again on ${name}`,
      });
    const warning = "Its sessions move to the other nodes, and it takes no new ones.";
    return (
      state === "serving" &&
      Boolean(url) &&
      dangerButton(context, "Drain", name, warning, () => api.post(route))
    );
  }
  const list = table("Nodes", {
    Name: ({ name }) => name,
    State: ({ state }) => mark(state, TONES[state] ?? "quiet"),
    "Sessions#": ({ sessions }) => sessions.toLocaleString("en"),
    "Awake#": ({ awake_sessions }) => awake_sessions.toLocaleString("en"),
    "Load#": ({ load }) => `${Math.round(load * 100)}%`,
    Version: ({ version }) => version,
    Started: ({ started_at }) => when(started_at),
    Actions: actions,
  });
  return {
    about: "Load is the part of a node's room that its sandboxes take.",
    body: list.element,
    refresh: async () => list.draw((await api.get("v1/nodes")).items),
  };
}
