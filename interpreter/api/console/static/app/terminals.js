// A session's terminals: a row to choose, open and close them, and the screen of the chosen one.

import { fetchOrThrow, path } from "../shared/api.js";
import { fill, h, onChange } from "../shared/dom.js";
import { unmasked } from "../shared/words.js";
import { action } from "./alerts.js";
import { TerminalLink } from "./terminal-link.js";

const READER_KEY = "cellblock-screen-reader";
const ENDINGS = {
  deleted: "The terminal was closed.",
  policy: "The terminal was closed, as the project's policy no longer allows it.",
  sandbox_lost: "The terminal ended when the session lost its processes.",
};
const ending = ({ end_reason, exit_code }) => ENDINGS[end_reason] ?? `It exited with code ${exit_code}.`;

function label({ name, argv, pid, status }) {
  const what = name ?? `${argv?.[0] ?? "shell"} ${pid ?? ""}`;
  return unmasked(what.slice(0, 40)) + (status === "running" ? "" : " (ended)");
}

export function terminalsPanel({ api, may }, view) {
  const route = `${view.route}/terminals`;
  const chooser = h("select", { "aria-label": "Which terminal", onchange: () => choose(chooser.value) });
  const note = h("small.grow", { role: "status" });
  const empty = h("p.empty", {}, "No terminals");
  const stage = h("div.screen", {}, empty);
  const forScreenReader = h("input", { type: "checkbox", onchange: configure });
  const closer = may("run") && action("Close", close, ".link");
  const ofChosen = [chooser, closer].filter(Boolean);
  let link, chosen, hasEnded, trouble, wantsFocus, hasLibrary;

  const asleep = `The session is hibernated.${may("run") ? " Typing wakes it." : ""}`;
  const drawNote = onChange((words) => fill(note, words));
  const showNote = () => {
    const isAsleep = link && view.session.state === "hibernated";
    drawNote(trouble ?? (isAsleep ? asleep : link && "Shift+Tab leaves the terminal."));
  };

  function configure() {
    localStorage.setItem(READER_KEY, forScreenReader.checked);
    link?.tell("configure", { mayType: may("run") && !hasEnded, forScreenReader: forScreenReader.checked });
  }

  const listener = {
    onReady() {
      configure();
      if (wantsFocus) link.tell("focus");
      wantsFocus = false;
    },
    onNote(words) {
      trouble = words;
      showNote();
    },
    onEnd(message) {
      hasEnded = true;
      configure();
      listener.onNote(ending(message));
      view.refreshPanel();
    },
  };

  function choose(id) {
    link?.close();
    [chosen, hasEnded, trouble] = [id, false, null];
    link = id ? new TerminalLink(api, route + path`/${id}`, listener) : null;
    fill(stage, link?.frame ?? empty);
    showNote();
  }

  const drawChoices = onChange((choices) => {
    fill(
      chooser,
      choices.map(([value, words]) => h("option", { value }, words)),
    );
  });

  async function refresh() {
    // A frame could not say that the server lacks the library.
    hasLibrary ??= await fetchOrThrow("console/xterm/xterm.css");
    const before = chosen;
    const { items } = await api.get(route);
    if (chosen !== before) return;
    if (!items.some(({ id }) => id === chosen)) {
      choose((items.findLast(({ status }) => status === "running") ?? items.at(-1))?.id);
    }
    drawChoices(items.map((terminal) => [terminal.id, label(terminal)]));
    chooser.value = chosen ?? "";
    for (const control of ofChosen) control.hidden = !chosen;
    showNote();
  }

  async function open() {
    const { id } = await api.post(route);
    wantsFocus = true;
    choose(id);
    view.refreshPanel();
  }

  async function close() {
    await api.request("DELETE", route + path`/${chosen}`);
    opener.focus();
    view.refreshPanel();
  }

  const opener = may("run") && action("New terminal", open, ".link");
  forScreenReader.checked = localStorage.getItem(READER_KEY) === "true";
  for (const control of ofChosen) control.hidden = true;
  view.signal.addEventListener("abort", () => link?.close());
  const option = h("label", {}, forScreenReader, "Screen reader");
  const tools = h("div.row", {}, chooser, opener, closer, h("span.grow"), option);
  const element = h("div.terminals", {}, tools, stage, note);
  return { element, refresh, alwaysPolls: true, onHide: () => link?.pause() };
}
