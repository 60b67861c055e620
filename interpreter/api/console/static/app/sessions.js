// The list of sessions, newest first.

import { path } from "../shared/api.js";
import { button, fill, h, keyedList, onChange } from "../shared/dom.js";
import { ago, unmasked } from "../shared/words.js";
import { action, complain } from "./dialogs.js";
import { createSession } from "./lifecycle.js";
import { meters, stateOf } from "./use.js";

const PAGE = 100;

export const sessionLink = (id) => `#/sessions/${id}`;
export const sessionTitle = (session) => unmasked(session.name ?? session.id.slice(0, 8));

function row({ id }, isSelected) {
  const summary = h("span.summary");
  const use = meters({ withLimits: false });
  const link = h("a", { href: sessionLink(id), "data-session": id }, summary, use.element);
  const draw = onChange(([title, [state, tone], details]) => {
    fill(summary, h("strong", { title }, title), h(`span.badge.${tone}`, {}, state), h("small", {}, details));
  });
  const update = (session) => {
    draw([sessionTitle(session), stateOf(session), `${session.image} · ${ago(session.last_activity)}`]);
    use.update(session);
    link.ariaCurrent = isSelected(id) ? "page" : null;
  };
  return { element: h("li", {}, link), update };
}

function projectChooser(api, onchange) {
  const chooser = h("select", { "aria-label": "Project", hidden: true, onchange });
  const option = ({ id, org, name }) => ({
    element: h("option", { value: id }, id === "default" ? name : `${org} / ${name}`),
  });
  const draw = keyedList(chooser, option);
  async function refresh() {
    const { items } = await api.get("v1/projects?limit=1000");
    draw(items);
    chooser.hidden = items.length < 2;
  }
  return { chooser, refresh };
}

export function sessionList(context) {
  const { api, identity, may } = context;
  let sessions = [];
  let pages = 1;
  let selected;
  const restart = () => {
    pages = 1;
    context.refresh();
  };
  const projects = may("operate") ? projectChooser(api, restart) : null;
  const options = [h("option", { value: "open" }, "Open"), h("option", { value: "closed" }, "Ended")];
  const state = h(
    "select",
    { "aria-label": "State", hidden: Boolean(identity.session_id), onchange: restart },
    options,
  );
  const filter = h("input", {
    type: "search",
    placeholder: "Name or id",
    "aria-label": "Find a session",
    oninput: draw,
  });
  const rows = h("ul.sessions");
  const drawRows = keyedList(rows, (session) => row(session, (id) => id === selected));
  const none = h("p.empty", { hidden: true }, "No sessions");
  const showOlder = () => {
    pages++;
    context.refresh();
  };
  const older = button("Show older", showOlder, ".link", { hidden: true });

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const found = sessions.filter(({ name, id }) => `${name ?? ""} ${id}`.toLowerCase().includes(wanted));
    drawRows(found);
    none.hidden = found.length > 0;
  }

  async function refresh() {
    await projects?.refresh();
    const project = projects?.chooser.value || identity.project_id;
    const route = path`v1/sessions?order=newest&usage=true&limit=${PAGE}&state=${state.value}&project_id=${project}`;
    let page = await api.get(route);
    const found = page.items;
    for (let number = 1; number < pages && page.next; number++) {
      page = await api.get(route + path`&after=${page.next}`);
      found.push(...page.items);
    }
    sessions = found;
    older.hidden = !page.next;
    draw();
  }

  /** Enter opens the first match; or asks the server, which knows those that are not listed. */
  async function onsubmit(event) {
    event.preventDefault();
    const wanted = filter.value.trim();
    const listed = rows.querySelector("a")?.dataset.session;
    try {
      if (wanted) location.hash = sessionLink(listed ?? (await api.get(path`v1/sessions/${wanted}`)).id);
    } catch (error) {
      complain(error.message);
    }
  }

  const create = context.mayCreate && action("New session", () => createSession(context), ".primary");
  const element = h(
    "nav.side",
    { "aria-label": "Sessions" },
    h("div.heading", {}, h("h2", {}, "Sessions"), create),
    projects?.chooser,
    h("form.filters", { onsubmit }, filter, state),
    h("div.scrolls", {}, rows, none, older),
  );
  const select = (id) => {
    selected = id;
    draw();
  };
  return { element, refresh, select };
}
