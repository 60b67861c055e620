// One session: what it is and uses, what can be done with it, its transcript and its panels.

import "../transcript.js";
import { path } from "../shared/api.js";
import { fill, h, onChange, saveBlob } from "../shared/dom.js";
import { clock, duration, megabytes } from "../shared/words.js";
import { composer } from "./composer.js";
import { action } from "./dialogs.js";
import { filesPanel } from "./files.js";
import { deleteSession, forkSession, restartKernel } from "./lifecycle.js";
import { panels } from "./panels.js";
import { refresher } from "./polling.js";
import { sessionTitle } from "./sessions.js";
import { timelinePanel } from "./timeline.js";
import { meters, stateOf } from "./use.js";
import { variablesPanel } from "./variables.js";

const POLL_MS = 2000;

function facts({ image, limits, ephemeral, egress, saved_at, last_loss }) {
  return [
    `${image} image`,
    `${limits.pids} processes`,
    `${megabytes(limits.disk_mb)} of files`,
    `${duration(limits.execution_timeout_s * 1000)} a cell`,
    limits.ttl_s && `lives ${duration(limits.ttl_s * 1000)}`,
    ephemeral && "ephemeral",
    !egress && "no network",
    saved_at && `saved ${clock(saved_at)}`,
    last_loss && `last loss ${clock(last_loss.time)}`,
  ].filter(Boolean);
}

function actions(context, view) {
  const { api, may } = context;
  const post = (verb) => async () => {
    await api.post(`${view.route}/${verb}`);
    view.refresh();
    context.refresh();
  };
  const exportNotebook = async () => {
    const notebook = await api.request("GET", `${view.route}/notebook`);
    saveBlob(await notebook.blob(), `${sessionTitle(view.session)}.ipynb`);
  };
  const isOpen = ({ state }) => may("run") && state !== "closed";
  const sleep = action("Hibernate", () =>
    post(view.session.state === "hibernated" ? "resume" : "hibernate")(),
  );
  const shownIf = new Map([
    [action("Interrupt", post("interrupt")), isOpen],
    [action("Restart", () => restartKernel(context, view.session)), isOpen],
    [sleep, (session) => isOpen(session) && !session.ephemeral],
    [
      action("Fork", () => forkSession(context, view.session)),
      (s) => isOpen(s) && context.mayCreate && s.saves_memory,
    ],
    [action("Export notebook", exportNotebook), () => true],
    [action("Delete", () => deleteSession(context, view.session), ".danger"), () => may("run")],
  ]);
  const update = (session) => {
    sleep.textContent = session.state === "hibernated" ? "Resume" : "Hibernate";
    for (const [element, isShown] of shownIf) element.hidden = !isShown(session);
  };
  return { element: h("div.buttons", {}, [...shownIf.keys()]), update };
}

function header(context, view) {
  const [title, state, details] = [h("h1"), h("span"), h("small.facts")];
  const use = meters({ withLimits: true });
  const buttons = actions(context, view);
  const draw = onChange(([name, [word, tone], listed]) => {
    document.title = `${name} · Cellblock`;
    fill(title, name).title = `${name}\n${view.session.id}`;
    fill(state, h(`span.badge.${tone}`, {}, word));
    fill(details, listed.join(" · "));
  });
  const update = (session) => {
    draw([sessionTitle(session), stateOf(session), facts(session)]);
    use.update(session);
    buttons.update(session);
  };
  const rows = [h("div.row", {}, title, state, buttons.element), h("div.row", {}, details, use.element)];
  return { element: h("header.about", {}, rows), update };
}

function build(context, view) {
  const transcript = Object.assign(h("cellblock-transcript"), {
    session: view.session.id,
    token: context.api.token,
  });
  const about = header(context, view);
  const box = context.may("run") ? composer(context, view, transcript) : null;
  const files = filesPanel(context, view);
  const tabs = panels(view, {
    Variables: variablesPanel(context, view),
    Files: files,
    Timeline: timelinePanel(context, view),
  });
  const onNews = () => {
    view.refresh();
    tabs.refresh();
  };
  transcript.addEventListener("cellblock-state", onNews);
  transcript.addEventListener("cellblock-event", ({ detail }) => {
    if (/finished$|started$|^session$|^approval/.test(detail.type)) onNews();
  });
  fill(view.element, about.element, h("div.work", {}, transcript, box?.element), tabs.element);
  if (box) files.takeDropsOn(view.element, () => tabs.select("Files"));
  // Someone who came by a link in the list keeps their place in it.
  if (!document.activeElement.closest("nav a")) box?.focus();
  return (session) => {
    about.update(session);
    if (box) box.element.hidden = session.state === "closed";
  };
}

export function sessionView(context, id, signal) {
  const view = { element: h("div.session"), route: path`v1/sessions/${id}`, signal };
  let update;
  async function refresh() {
    try {
      view.session = await context.api.get(`${view.route}?usage=true`);
    } catch (error) {
      // Other trouble shows in the top bar, and may pass.
      if (error.status === 404)
        fill(view.element, h("p.centred.gone", {}, "There is no such session. It may have been deleted."));
      return;
    }
    if (!signal.aborted) (update ??= build(context, view))(view.session);
  }
  view.refresh = refresher(refresh, signal, POLL_MS);
  return view;
}
