// Source code, coloured. Long code is folded.

import { button, fill, h } from "./dom.js";
import { unmasked } from "./words.js";

const FOLDED_LINES = 30;
const FOLDED_CHARS = 4000;
const COLOURED_CHARS = 20_000;
const KEYWORDS =
  "False None True and as assert async await break class continue def del elif else except finally for from " +
  "global if import in is lambda nonlocal not or pass raise return try while with yield";
const PYTHON = new RegExp(
  [
    /(?<comment>#.*)/.source,
    /(?<string>"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)/.source,
    `(?<keyword>\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b)`,
    /(?<number>\b\d[\w.]*)/.source,
  ].join("|"),
  "g",
);

function coloured(text, language) {
  if (language !== "python" || text.length > COLOURED_CHARS) return [text];
  const parts = [];
  let done = 0;
  for (const { 0: token, index, groups } of text.matchAll(PYTHON)) {
    parts.push(
      text.slice(done, index),
      h(`span.${Object.keys(groups).find((kind) => groups[kind])}`, {}, token),
    );
    done = index + token.length;
  }
  return [...parts, text.slice(done)];
}

export function codeBlock(source, language, { mayFold = true, foldedLines = FOLDED_LINES } = {}) {
  const text = unmasked(source).replace(/^\n+/, "").trimEnd();
  const start = text.slice(0, FOLDED_CHARS).split("\n", foldedLines).join("\n");
  const block = h("div.code");
  const show = (shown) => fill(block, h("pre", {}, coloured(shown, language)), shown !== text && more);
  const more = button("Show all the code", () => show(text), ".link");
  return show(mayFold ? start : text);
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export const commandLine = (argv) => argv.map(quoted).join(" ");
