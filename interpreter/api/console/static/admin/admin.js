// The admin pages: which there are, who has each, and the frame around them.

import { refresher } from "../app/polling.js";
import { fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { imagesPage } from "./images.js";
import { nodesPage } from "./nodes.js";
import { policyPage } from "./policy.js";
import { projectsPage } from "./projects.js";
import { secretsPage } from "./secrets.js";
import { tokensPage } from "./tokens.js";
import { usagePage } from "./usage.js";
import { usersPage } from "./users.js";
import { volumesPage } from "./volumes.js";

const POLL_MS = 3000;
// Each makes `{title, about, tools, body, refresh}`. A signed-in user has the first two for what is their own.
const PAGES = {
  usage: ["Usage", "own", usagePage],
  tokens: ["Tokens", "own", tokensPage],
  users: ["Users", "administer", usersPage],
  projects: ["Projects", "operate", projectsPage],
  policy: ["Policy", "administer", policyPage],
  secrets: ["Secrets", "administer", secretsPage],
  images: ["Images", "administer", imagesPage],
  volumes: ["Volumes", "administer", volumesPage],
  nodes: ["Nodes", "operate", nodesPage],
};

function pageView(context, [title, , make], signal) {
  const why = h("p.note.bad", { role: "alert", hidden: true });
  const refresh = refresher(
    async () => {
      const error = await page.refresh().then(
        () => null,
        (error) => error,
      );
      fill(why, error && explain(error)).hidden = !error;
    },
    signal,
    POLL_MS,
  );
  const page = make({ ...context, project: context.projects.chosen(), refreshPage: refresh }, signal);
  document.title = `${title} · Cellblock`;
  const heading = h("div.row.heading", {}, h("h1.grow", {}, title), page.tools);
  return {
    element: h(
      "div.page.admin",
      {},
      h("div.stack", {}, heading, h("p.purpose", {}, page.about), why, page.body),
    ),
  };
}

/** Null for a token that has none of the pages. */
export function adminArea(context) {
  const { may, isSignedIn } = context;
  const has = (needed) => (needed === "own" ? isSignedIn || may("administer") : may(needed));
  const own = Object.entries(PAGES).filter(([, [, needed]]) => has(needed));
  if (!own.length) return null;
  const name = may("administer") ? "Admin" : "Account";
  const links = new Map(own.map(([key, [title]]) => [key, h("a", { href: `#/admin/${key}` }, title)]));
  const items = Array.from(links.values(), (link) => h("li", {}, link));
  const side = h(
    "nav.side.admin-side",
    { "aria-label": name },
    context.projects.select(),
    h("ul.sessions", {}, items),
  );

  function view(key, signal) {
    const chosen = links.has(key) ? key : own[0][0];
    for (const [other, link] of links) link.ariaCurrent = other === chosen ? "page" : null;
    return pageView(context, PAGES[chosen], signal);
  }
  return { side, view, link: h("a.tab", { href: "#/admin" }, name) };
}
