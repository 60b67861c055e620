// Draws a terminal with xterm.js. This frame has no origin, no network and no token, as the output is untrusted.

import { FitAddon, Terminal } from "../xterm/index.js";

const screen = new Terminal({
  fontFamily: '"JetBrains Mono", ui-monospace, "SF Mono", Menlo, Consolas, monospace',
  fontSize: 12.5,
  lineHeight: 1.15,
  scrollback: 10_000,
  minimumContrastRatio: 4.5,
  theme: { background: "#0f1218", foreground: "#e3e7ee" },
  disableStdin: true,
});
const fitter = new FitAddon();
const tell = (type, fields) => parent.postMessage({ type, ...fields }, "*");
const size = () => ({ rows: screen.rows, cols: screen.cols });
const asBytes = (text) => Uint8Array.from(text, (letter) => letter.charCodeAt(0));
let mayType = false;
let replays = 0;

/** Ctrl+C copies while text is selected, Ctrl+V pastes, and Shift+Tab leaves. */
function isForTheBrowser({ key, ctrlKey, shiftKey }) {
  if (key === "Tab") return shiftKey || !mayType;
  const letter = ctrlKey && key.toLowerCase();
  return letter === "v" || (letter === "c" && screen.hasSelection());
}

const HANDLERS = {
  configure(options) {
    mayType = options.mayType;
    Object.assign(screen.options, { disableStdin: !mayType, screenReaderMode: options.forScreenReader });
    if (mayType) fitter.fit();
  },
  output({ data, is_replay }) {
    // Old output may ask the terminal questions, whose answers would now be typed at a prompt.
    if (is_replay) screen.write("", () => replays++);
    screen.write(data, () => {
      if (is_replay) replays--;
      tell("drawn", { length: data.length });
    });
  },
  size: ({ rows, cols }) => mayType || screen.resize(cols, rows),
  focus: () => screen.focus(),
};

screen.loadAddon(fitter);
screen.open(document.querySelector("main"));
screen.attachCustomKeyEventHandler((event) => !isForTheBrowser(event));
screen.onData((data) => replays || tell("input", { data, ...size() }));
screen.onBinary((text) => tell("input", { data: asBytes(text), ...size() }));
// Whoever is using the terminal sets its size. Looking at it changes nothing.
screen.onResize(() => document.hasFocus() && tell("resize", size()));
screen.textarea.addEventListener("focus", () => mayType && tell("resize", size()));
addEventListener("resize", () => mayType && fitter.fit());
addEventListener("message", ({ source, data }) => source === parent && HANDLERS[data.type]?.(data));
tell("ready");
