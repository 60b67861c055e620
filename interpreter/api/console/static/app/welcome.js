// What shows until a session is chosen.

import { h } from "../shared/dom.js";
import { action } from "./alerts.js";
import { createSession } from "./lifecycle.js";

function doors(api) {
  const url = api.url("").href.slice(0, -1);
  const ways = {
    Python: `interpreter.Client("${url}", token)`,
    MCP: `${url}/mcp`,
    JupyterLab: `cellblock lab --url ${url}`,
    HTTP: `${url}/openapi.json`,
  };
  const rows = Object.entries(ways).flatMap(([name, how]) => [
    h("dt", {}, name),
    h("dd", {}, h("code", {}, how)),
  ]);
  return h("section.card.doors", {}, h("h2", {}, "Or connect a client, with your token"), h("dl", {}, rows));
}

export function welcome(context) {
  const hint = context.mayCreate ? "Start one here, or open one" : "Open one";
  const element = h(
    "div.centred.welcome",
    {},
    h("h1", {}, "Each session is a kernel in a sandbox"),
    h("p", {}, `${hint} to watch what a model, a notebook or a script is doing in it.`),
    context.mayCreate && [
      action("Start a session", () => createSession(context), ".primary"),
      doors(context.api),
    ],
  );
  return { element };
}
