// The tabs beside a transcript. Only the one in view asks the server for anything.

import { button, fill, h } from "../shared/dom.js";
import { refresher } from "./polling.js";

const KEY = "cellblock-panel";
// Uploads, and requests by running code, make no event.
const POLL_MS = 5000;
const WHY_NOT = {
  session_hibernated: "The session is hibernated, and looking does not wake it. Resume it, or run something.",
  kernel_busy: "The kernel is busy. Its variables will show when the cell ends.",
};

/** Each panel has an `element`, and a `refresh` that may throw. */
export function panels(view, byName) {
  const names = Object.keys(byName);
  const why = h("p.empty", { role: "status", hidden: true });
  const body = h("div.scrolls", { role: "tabpanel", tabindex: 0 });
  const tabs = names.map((name) => button(name, () => select(name), "", { role: "tab" }));
  let current;

  async function load() {
    const panel = byName[current];
    const error = await panel.refresh().then(
      () => null,
      (error) => error,
    );
    if (panel !== byName[current]) return;
    fill(why, WHY_NOT[error?.code] ?? error?.message).hidden = !error;
    panel.element.classList.toggle("stale", Boolean(error));
  }
  const refresh = (view.refreshPanel = refresher(load, view.signal));
  const polling = setInterval(
    () => view.session.state === "running" && !view.session.frozen && refresh(),
    POLL_MS,
  );
  view.signal.addEventListener("abort", () => clearInterval(polling));

  function select(name) {
    current = name;
    sessionStorage.setItem(KEY, name);
    for (const tab of tabs) {
      tab.ariaSelected = String(tab.textContent === name);
      tab.tabIndex = tab.textContent === name ? 0 : -1;
    }
    why.hidden = true;
    fill(body, why, byName[name].element).ariaLabel = name;
    refresh();
  }

  function onkeydown({ key }) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const next = (names.indexOf(current) + step + names.length) % names.length;
    select(names[next]);
    tabs[next].focus();
  }

  select(names.find((name) => name === sessionStorage.getItem(KEY)) ?? names[0]);
  const element = h(
    "aside.panels",
    { "aria-label": "Details" },
    h("div.tabs", { role: "tablist", onkeydown }, tabs),
    body,
  );
  return { element, refresh, select };
}
