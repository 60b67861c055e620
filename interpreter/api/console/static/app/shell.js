// The frame around every view: the top bar, the list of sessions, and the routes.

import { adminArea } from "../admin/admin.js";
import { button, fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { unmasked } from "../shared/words.js";
import { alerts, clearAlerts, noteServerAnswered } from "./alerts.js";
import { approvalsView } from "./approvals.js";
import { refresher } from "./polling.js";
import { projectChooser } from "./projects.js";
import { sessionView } from "./session.js";
import { sessionLink, sessionList } from "./sessions.js";
import { themeButton } from "./theme.js";
import { welcome } from "./welcome.js";

const POLL_MS = 2000;

export const brand = (tag) =>
  h(`${tag}.brand`, {}, h("img", { src: "console/icon.svg", alt: "" }), h("span", {}, "Cellblock"));

export function shell(context) {
  const { identity, may, signOut } = context;
  const always = new AbortController().signal;
  const main = h("main", { tabindex: -1 });
  const trouble = h("span.badge.waiting", { role: "status", hidden: true });
  let leaving = new AbortController();

  context.mayCreate = may("run") && !identity.session_id;
  context.refresh = refresher(poll, always, POLL_MS);
  context.projects = projectChooser(context, () => {
    list.restart();
    if (location.hash.startsWith("#/admin")) route();
  });
  const list = sessionList(context);
  const approvals = may("approve") ? approvalsView(context) : null;
  const admin = adminArea(context);

  async function poll() {
    try {
      await context.projects.refresh();
      await Promise.all([list.refresh(), approvals?.refresh()]);
      trouble.hidden = true;
      noteServerAnswered();
    } catch (error) {
      if (error.status === 401) signOut(explain(error));
      if (error.code === "project_not_found" && context.isSignedIn && !may("operate")) location.reload();
      fill(trouble, explain(error)).hidden = false;
    }
  }

  function route() {
    leaving.abort();
    leaving = new AbortController();
    const sessionId = location.hash.match(/^#\/sessions\/([\w-]+)$/)?.[1];
    const isApprovals = approvals && location.hash === "#/approvals";
    const inAdmin = admin && location.hash.match(/^#\/admin\/?(\w*)$/);
    if (!sessionId && !isApprovals && identity.session_id)
      return location.replace(sessionLink(identity.session_id));
    document.title = "Cellblock";
    let view = isApprovals ? approvals : welcome(context);
    if (sessionId) view = sessionView(context, sessionId, leaving.signal);
    if (inAdmin) view = admin.view(inAdmin[1], leaving.signal);
    clearAlerts();
    fill(main, view.element);
    layout.classList.toggle("at-home", !sessionId && !isApprovals && !inAdmin);
    layout.classList.toggle("in-admin", Boolean(inAdmin));
    list.element.hidden = Boolean(inAdmin);
    list.select(sessionId);
    if (approvals) approvals.link.ariaCurrent = isApprovals ? "page" : null;
    if (admin) [admin.side.hidden, admin.link.ariaCurrent] = [!inAdmin, inAdmin ? "page" : null];
  }

  const name = identity.user?.name ?? identity.name;
  const bar = h(
    "header.bar",
    {},
    button("Skip to the content", () => main.focus(), ".skip"),
    h("a", { href: "#/" }, brand("span")),
    !identity.session_id && h("a.tab.to-sessions", { href: "#/" }, "Sessions"),
    approvals?.link,
    admin?.link,
    h("span.grow"),
    trouble,
    h("small", {}, name ? `${unmasked(name)} (${identity.role})` : identity.role),
    themeButton(),
    button("Sign out", () => signOut(), ".plain"),
  );
  const layout = h("div.shell", {}, bar, alerts, list.element, admin?.side, main);
  fill(document.body, layout);
  addEventListener("hashchange", route);
  // An admin page names its project, so the names must be known first.
  if (location.hash.startsWith("#/admin")) context.projects.refresh().then(route, route);
  else route();
}
