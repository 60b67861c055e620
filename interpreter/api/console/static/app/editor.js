// The code editor, which is Ace. The page has loaded it before any module runs.

import { h } from "../shared/dom.js";

const MODES = { python: "python", bash: "sh", r: "r", javascript: "javascript" };
const MOST_LINES = 14;
const FEWEST_LINES = 3;
// The box may have one line for each step of the window's height, past what the rest of the page needs.
const [RESERVED_PX, STEP_PX] = [400, 48];
const NAME = /[\p{L}\p{N}_]/u;

// The page parses no string as markup, and may style itself only from files. Ace empties elements with `innerHTML`.
window.trustedTypes?.createPolicy("default", { createHTML: (html) => (html === "" ? html : null) });
ace.config.set("useStrictCSP", true);

/** Ace replaces the name before the cursor, but a kernel may replace more or less than that. */
function kernelCompleter(complete) {
  async function getCompletions(editor, session, position, name, callback) {
    const code = session.getTextRange({ start: { row: 0, column: 0 }, end: position });
    const { matches, cursor_start } = await complete(code);
    const kept = [...code].slice(0, cursor_start).join("");
    const beforeName = code.slice(0, code.length - name.length);
    const wholes = matches.map((match) => kept + match).filter((whole) => whole.startsWith(beforeName));
    callback(
      null,
      wholes.map((whole, index) => ({ value: whole.slice(beforeName.length), score: -index })),
    );
  }
  return { getCompletions, identifierRegexps: [NAME] };
}

/** Tab indents or completes. It moves the focus, as everywhere else, after Escape and in an empty box. */
function letTabLeave(editor) {
  let wasEscaped = false;
  const onkeydown = (event) => {
    if (event.key === "Tab" && (wasEscaped || !editor.getValue())) event.stopPropagation();
    if (event.key !== "Shift") wasEscaped = event.key === "Escape";
  };
  editor.container.addEventListener("keydown", onkeydown, true);
  editor.on("blur", () => (wasEscaped = false));
}

function newEditor(label, onChange, signal, options) {
  const editor = ace.edit(h("div.editor"), {
    theme: { cssClass: "ace-cellblock" },
    wrap: true,
    showPrintMargin: false,
    highlightActiveLine: false,
    behavioursEnabled: false,
    enableMobileMenu: false,
    newLineMode: "unix",
    useWorker: false,
    ...options,
  });
  // Ace keeps the cursor's row in `aria-label`.
  editor.textInput.getElement().setAttribute("aria-labelledby", label.id);
  // These need parts of Ace that are not served.
  editor.commands.removeCommands([
    "find",
    "replace",
    "gotoline",
    "showSettingsMenu",
    "openCommandPalette",
    "goToNextError",
    "goToPreviousError",
  ]);
  letTabLeave(editor);
  editor.on("change", onChange);
  signal.addEventListener("abort", () => editor.destroy());
  return editor;
}

/** An editor for JSON or TOML, which marks the lines of `problems`. */
export function textEditor({ label, isReadOnly, onChange }, signal) {
  const options = {
    minLines: 12,
    maxLines: Infinity,
    tabSize: 2,
    showFoldWidgets: false,
    readOnly: isReadOnly,
  };
  const editor = newEditor(label, onChange, signal, { ...options, highlightGutterLine: false });
  const { session } = editor;
  let marked = [];
  editor.on("change", () =>
    session.setMode(/^\s*\{/.test(editor.getValue()) ? "ace/mode/json" : "ace/mode/toml"),
  );
  return {
    element: editor.container,
    get text() {
      return editor.getValue();
    },
    set text(text) {
      editor.setValue(text, -1);
    },
    set problems(problems) {
      for (const [row, marker] of marked) {
        session.removeGutterDecoration(row, "has-problem");
        session.removeMarker(marker);
      }
      const rows = problems.filter(({ line }) => line).map(({ line }) => line - 1);
      for (const row of rows) session.addGutterDecoration(row, "has-problem");
      marked = rows.map((row) => [
        row,
        session.addMarker(new ace.Range(row, 0, row, 1), "problem-line", "fullLine"),
      ]);
    },
    goTo(line) {
      editor.gotoLine(line);
      editor.focus();
    },
  };
}

/** `onRecall(step)` is called for ↑ on the first line and ↓ on the last, and says whether it took the key. */
export function codeEditor({ label, hint, onChange, onRun, onRecall, complete }, signal) {
  const editor = newEditor(label, onChange, signal, {
    placeholder: "Code to run in this session",
    minLines: 2,
    showGutter: false,
    enableBasicAutocompletion: [kernelCompleter(complete)],
  });
  editor.textInput.getElement().setAttribute("aria-describedby", hint.id);

  function completeOrIndent() {
    const { row, column } = editor.getCursorPosition();
    const isAfterCode =
      editor.selection.isEmpty() && /\S$/.test(editor.session.getLine(row).slice(0, column));
    if (isAfterCode) editor.execCommand("startAutocomplete");
    else editor.indent();
  }

  function recallOrMove(step, move) {
    const isAtEdge = editor.getCursorPosition().row === (step < 0 ? 0 : editor.session.getLength() - 1);
    if (!(isAtEdge && onRecall(step))) editor.execCommand(move);
  }

  editor.commands.addCommands([
    { name: "run", bindKey: "Shift-Enter|Ctrl-Enter|Command-Enter", exec: () => void onRun() },
    { name: "completeOrIndent", bindKey: "Tab", exec: completeOrIndent },
    { name: "recallEarlier", bindKey: "Up", exec: () => recallOrMove(-1, "golineup") },
    { name: "recallLater", bindKey: "Down", exec: () => recallOrMove(1, "golinedown") },
  ]);

  function fitHeight() {
    const lines = Math.floor((innerHeight - RESERVED_PX) / STEP_PX);
    editor.setOption("maxLines", Math.max(FEWEST_LINES, Math.min(MOST_LINES, lines)));
  }
  addEventListener("resize", fitHeight, { signal });
  fitHeight();

  return {
    element: editor.container,
    get text() {
      return editor.getValue();
    },
    /** It can be undone. */
    set text(text) {
      editor.completer?.detach();
      editor.setValue(text, 1);
      // Or its hidden field keeps the old text until a timer fires, and a prompt takes that for typing.
      editor.endOperation();
    },
    set language(language) {
      editor.session.setMode(`ace/mode/${MODES[language.toLowerCase()] ?? "text"}`);
    },
    focus: () => editor.focus(),
  };
}
