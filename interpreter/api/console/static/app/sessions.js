// The list of sessions, newest first.

import { path } from "../shared/api.js";
import { button, fill, h, keyedList, onChange } from "../shared/dom.js";
import { ago, unmasked } from "../shared/words.js";
import { action, complain } from "./alerts.js";
import { createSession } from "./lifecycle.js";
import { meters, stateOf } from "./use.js";

const PAGE = 100;
const SESSION_ID = /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i;

export const sessionLink = (id) => `#/sessions/${id}`;
export const sessionTitle = (session) => unmasked(session.name ?? session.id.slice(0, 8));

function row({ id }, isSelected, userId) {
  const summary = h("span.summary");
  const use = meters({ withLimits: false });
  const link = h("a", { href: sessionLink(id), "data-session": id }, summary, use.element);
  const draw = onChange(([title, [state, tone], details]) => {
    fill(summary, h("strong", { title }, title), h(`span.badge.${tone}`, {}, state), h("small", {}, details));
  });
  const update = (session) => {
    const { owner, image, last_activity } = session;
    const whose = owner && owner.id !== userId ? unmasked(owner.name) : image;
    draw([sessionTitle(session), stateOf(session), `${whose} · ${ago(last_activity)}`]);
    use.update(session);
    link.ariaCurrent = isSelected(id) ? "page" : null;
  };
  return { element: h("li", {}, link), update };
}

export function sessionList(context) {
  const { api, identity, projects } = context;
  let sessions = [];
  let pages = 1;
  let selected;
  const restart = () => {
    pages = 1;
    context.refresh();
  };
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
  const drawRows = keyedList(rows, (session) => row(session, (id) => id === selected, identity.user?.id));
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
    const project = projects.chosen();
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

  /** The server knows the sessions that are not listed, by their names in the token's own project. */
  async function findUnlisted(wanted) {
    if (SESSION_ID.test(wanted)) return wanted.toLowerCase();
    if (projects.chosen() !== identity.project_id)
      throw new Error("No listed session has that name. Show older ones, or give its id.");
    return (await api.get(path`v1/sessions/${wanted}`)).id;
  }

  /** Enter opens the first match. */
  async function onsubmit(event) {
    event.preventDefault();
    const wanted = filter.value.trim();
    const listed = rows.querySelector("a")?.dataset.session;
    try {
      if (wanted) location.hash = sessionLink(listed ?? (await findUnlisted(wanted)));
    } catch (error) {
      complain(error);
    }
  }

  const create = context.mayCreate && action("New session", () => createSession(context), ".primary");
  const element = h(
    "nav.side",
    { "aria-label": "Sessions" },
    h("div.heading", {}, h("h2", {}, "Sessions"), create),
    projects.select(),
    h("form.filters", { onsubmit }, filter, state),
    h("div.scrolls", {}, rows, none, older),
  );
  const select = (id) => {
    selected = id;
    draw();
  };
  return { element, refresh, restart, select };
}
