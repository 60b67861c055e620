// One session: its transcript, the box to run code and the panels; or the timeline of one that was deleted.

import "../transcript.js";
import { path } from "../shared/api.js";
import { fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { composer } from "./composer.js";
import { filesPanel } from "./files.js";
import { panels } from "./panels.js";
import { refresher } from "./polling.js";
import { sessionHeader } from "./session-header.js";
import { terminalsPanel } from "./terminals.js";
import { timelinePanel } from "./timeline.js";
import { variablesPanel } from "./variables.js";

const POLL_MS = 2000;

/** Draws an open or ended session, and returns the function that updates its header. */
function showSession(context, view, { hasEnded }) {
  const transcript = Object.assign(h("cellblock-transcript"), { session: view.id, token: context.api.token });
  const header = sessionHeader(context, view);
  const box = context.may("run") && !hasEnded ? composer(context, view, transcript) : null;
  const ofSandbox = hasEnded
    ? {}
    : { Variables: variablesPanel(context, view), Files: filesPanel(context, view) };
  const last = hasEnded ? {} : { Terminal: terminalsPanel(context, view) };
  const tabs = panels(view, { ...ofSandbox, Timeline: timelinePanel(context, view), ...last });
  const onNews = () => {
    view.refresh();
    tabs.refresh();
  };
  transcript.addEventListener("cellblock-state", onNews);
  transcript.addEventListener("cellblock-event", ({ detail }) => {
    if (/finished$|started$|^session$|^approval/.test(detail.type)) onNews();
  });
  const work = h("div.work", {}, transcript, box?.element);
  const element = h("div.session", {}, header.element, work, tabs.element);
  fill(view.element, element);
  if (box) ofSandbox.Files.takeDropsOn(element, () => tabs.select("Files"));
  // Someone who came by a link in the list keeps their place in it.
  if (!document.activeElement.closest("nav a")) box?.focus();
  return header.update;
}

function showDeleted(context, view, notFound) {
  const timeline = timelinePanel(context, view);
  const show = (...parts) => fill(view.element, h("div.page", { tabindex: 0 }, h("div.stack", {}, parts)));
  view.refreshPanel = refresher(async () => {
    try {
      await timeline.refresh();
      const note = h("p.note", {}, "This session has been deleted. Only its timeline is left.");
      show(h("h1", {}, view.id), note, h("div.card", {}, timeline.element));
    } catch (error) {
      show(h("p.empty", {}, explain(error.status === 404 ? notFound : error)));
    }
  }, view.signal);
}

export function sessionView(context, id, signal) {
  const view = { id, element: h("div.view"), route: path`v1/sessions/${id}` };
  let stage, update, leavingStage;

  /** Moves to the stage "open", "ended" or "deleted". Returns whether that is new, and the view must be rebuilt. */
  function enter(next) {
    if (next === stage) return false;
    leavingStage?.abort();
    [stage, leavingStage] = [next, new AbortController()];
    view.signal = AbortSignal.any([signal, leavingStage.signal]);
    return true;
  }

  async function refresh() {
    if (stage === "deleted") return;
    try {
      view.session = await context.api.get(`${view.route}?usage=true`);
    } catch (error) {
      // Other trouble shows in the top bar, and may pass.
      if (error.status === 404 && enter("deleted")) showDeleted(context, view, error);
      return;
    }
    if (signal.aborted) return;
    // The address may have its name, which can pass to another session.
    Object.assign(view, { id: view.session.id, route: path`v1/sessions/${view.session.id}` });
    const hasEnded = view.session.state === "closed";
    if (enter(hasEnded ? "ended" : "open")) update = showSession(context, view, { hasEnded });
    update(view.session);
  }
  view.refresh = refresher(refresh, signal, POLL_MS);
  return view;
}
