// What a session is and uses, and what can be done with it.

import { fill, h, onChange, saveBlob } from "../shared/dom.js";
import { clock, duration, megabytes, unmasked } from "../shared/words.js";
import { action } from "./alerts.js";
import { deleteSession, forkSession, restartKernel, shareSession } from "./lifecycle.js";
import { sessionTitle } from "./sessions.js";
import { meters, stateOf } from "./use.js";

function sharing({ owner, shared_with, shared_with_project }) {
  const others = shared_with_project ? "the project" : shared_with.map(({ name }) => name).join(", ");
  return owner && unmasked(others ? `${owner.name}'s, shared with ${others}` : `private to ${owner.name}`);
}

function facts(session) {
  const { image, limits, ephemeral, egress, saved_at, last_loss } = session;
  return [
    sharing(session),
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
  const { api, may, identity } = context;
  const change = (label, work, style) =>
    action(
      label,
      async () => {
        await work();
        view.refresh();
        context.refresh();
      },
      style,
    );
  const post = (verb) => api.post(`${view.route}/${verb}`);
  const exportNotebook = async () => {
    const notebook = await api.request("GET", `${view.route}/notebook`);
    saveBlob(await notebook.blob(), `${sessionTitle(view.session)}.ipynb`);
  };
  const isOpen = ({ state }) => may("run") && state !== "closed";
  const sleep = change("Hibernate", () => post(view.session.state === "hibernated" ? "resume" : "hibernate"));
  const shownIf = new Map([
    [
      change("Interrupt", () => post("interrupt")),
      (session) => isOpen(session) && (session.busy || session.state === "running"),
    ],
    [action("Restart", () => restartKernel(context, view.session)), isOpen],
    [sleep, (session) => isOpen(session) && !session.ephemeral],
    [
      action("Fork", () => forkSession(context, view.session)),
      (s) => isOpen(s) && context.mayCreate && s.saves_memory,
    ],
    [
      change("Share", () => shareSession(context, view.session)),
      (s) =>
        isOpen(s) && s.owner && context.mayCreate && (may("administer") || s.owner.id === identity.user?.id),
    ],
    [action("Export notebook", exportNotebook), () => true],
    [change("Delete", () => deleteSession(context, view.session), ".danger"), () => may("run")],
  ]);
  const update = (session) => {
    sleep.textContent = session.state === "hibernated" ? "Resume" : "Hibernate";
    for (const [element, isShown] of shownIf) element.hidden = !isShown(session);
  };
  return { element: h("div.buttons", {}, [...shownIf.keys()]), update };
}

export function sessionHeader(context, view) {
  const [title, state, details] = [h("h1"), h("span"), h("small.facts")];
  const use = meters({ withLimits: true });
  const buttons = actions(context, view);
  const draw = onChange(([name, [word, tone], listed]) => {
    document.title = `${name} · Cellblock`;
    fill(title, name).title = `${name}\n${view.session.id}`;
    fill(state, h(`span.badge.${tone}`, {}, word));
    fill(details, (details.title = listed.join(" · ")));
  });
  const update = (session) => {
    const project = context.identity.project_name
      ? [`project ${context.projects.nameOf(session.project_id)}`]
      : [];
    draw([sessionTitle(session), stateOf(session), [...project, ...facts(session)]]);
    use.update(session);
    buttons.update(session);
  };
  const rows = [h("div.row", {}, title, state, buttons.element), h("div.row", {}, details, use.element)];
  return { element: h("header.about", {}, rows), update };
}
