// The tabs beside a transcript. Only the one in view asks the server for anything.

import { button, fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { refresher } from "./polling.js";

const KEY = "cellblock-panel";
// Uploads, and requests by running code, make no event.
const POLL_MS = 5000;
// As in session.css. There is then room for one thing at a time, and the transcript gets a tab too.
const NARROW = matchMedia("(max-width: 1100px)");
const TRANSCRIPT = "Transcript";

/** Each panel has an `element`, and a `refresh` that may throw. It may have `onHide` and `alwaysPolls`. */
export function panels(view, byName) {
  const why = h("p.empty", { role: "status", hidden: true });
  const body = h("div.scrolls", { role: "tabpanel", tabindex: 0 });
  const tabs = new Map(
    [TRANSCRIPT, ...Object.keys(byName)].map((name) => [
      name,
      button(name, () => select(name), "", { role: "tab" }),
    ]),
  );
  let current;

  async function load() {
    const panel = byName[current];
    const error = await panel?.refresh().then(
      () => null,
      (error) => error,
    );
    if (!panel || panel !== byName[current]) return;
    fill(why, error && explain(error)).hidden = !error;
    panel.element.classList.toggle("stale", Boolean(error));
  }
  const refresh = (view.refreshPanel = refresher(load, view.signal));
  const isActive = () => view.session.state === "running" && !view.session.frozen;
  const polling = setInterval(() => (isActive() || byName[current]?.alwaysPolls) && refresh(), POLL_MS);
  view.signal.addEventListener("abort", () => clearInterval(polling));

  function select(chosen) {
    byName[current]?.onHide?.();
    current = chosen;
    if (chosen !== TRANSCRIPT) sessionStorage.setItem(KEY, chosen);
    for (const [name, tab] of tabs) {
      tab.ariaSelected = String(name === chosen);
      tab.tabIndex = name === chosen ? 0 : -1;
    }
    why.hidden = true;
    body.hidden = chosen === TRANSCRIPT;
    fill(body, why, byName[chosen]?.element).ariaLabel = chosen;
    refresh();
  }

  function fitWidth() {
    const remembered = sessionStorage.getItem(KEY);
    tabs.get(TRANSCRIPT).hidden = !NARROW.matches;
    select(NARROW.matches ? TRANSCRIPT : remembered in byName ? remembered : Object.keys(byName)[0]);
  }

  function onkeydown({ key }) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const names = [...tabs.keys()].filter((name) => !tabs.get(name).hidden);
    select(names[(names.indexOf(current) + step + names.length) % names.length]);
    tabs.get(current).focus();
  }

  NARROW.addEventListener("change", fitWidth, { signal: view.signal });
  fitWidth();
  const element = h(
    "aside.panels",
    { "aria-label": "Details" },
    h("div.tabs", { role: "tablist", onkeydown }, [...tabs.values()]),
    body,
  );
  return { element, refresh, select };
}
