// The frame around every view: the top bar, the list of sessions, and the routes.

import { button, fill, h } from "../shared/dom.js";
import { approvalsView } from "./approvals.js";
import { alerts } from "./dialogs.js";
import { refresher } from "./polling.js";
import { sessionView } from "./session.js";
import { sessionLink, sessionList } from "./sessions.js";
import { themeButton } from "./theme.js";
import { welcome } from "./welcome.js";

const POLL_MS = 2000;

export const brand = (tag) =>
  h(`${tag}.brand`, {}, h("img", { src: "console/icon.svg", alt: "" }), "Cellblock");

export function shell(context) {
  const { identity, may, signOut } = context;
  const always = new AbortController().signal;
  const main = h("main", { tabindex: -1 });
  const trouble = h("span.badge.waiting", { role: "status", hidden: true });
  const approvals = may("approve") ? approvalsView(context) : null;
  let leaving = new AbortController();

  context.mayCreate = may("run") && !identity.session_id;
  context.refresh = refresher(poll, always, POLL_MS);
  const list = sessionList(context);

  async function poll() {
    try {
      await Promise.all([list.refresh(), approvals?.refresh()]);
      trouble.hidden = true;
    } catch (error) {
      if (error.status === 401) signOut(error.message);
      fill(trouble, error.message).hidden = false;
    }
  }

  function route() {
    leaving.abort();
    leaving = new AbortController();
    const sessionId = location.hash.match(/^#\/sessions\/([\w-]+)$/)?.[1];
    const isApprovals = approvals && location.hash === "#/approvals";
    if (!sessionId && !isApprovals && identity.session_id)
      return location.replace(sessionLink(identity.session_id));
    document.title = "Cellblock";
    const view = sessionId
      ? sessionView(context, sessionId, leaving.signal)
      : isApprovals
        ? approvals
        : welcome(context);
    fill(main, view.element);
    list.select(sessionId);
    if (approvals) approvals.link.ariaCurrent = isApprovals ? "page" : null;
  }

  const bar = h(
    "header.bar",
    {},
    button("Skip to the content", () => main.focus(), ".skip"),
    h("a", { href: "#/" }, brand("span")),
    approvals?.link,
    h("span.grow"),
    trouble,
    h("small", {}, identity.name ? `${identity.name} (${identity.role})` : identity.role),
    themeButton(),
    button("Sign out", () => signOut(), ".plain"),
  );
  fill(document.body, h("div.shell", {}, bar, list.element, main), alerts);
  addEventListener("hashchange", route);
  route();
}
