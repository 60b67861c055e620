// Draws HTML, Markdown that the server has made into HTML, LaTeX and SVG.

import { create, output } from "./document.js";
import { inertNodes } from "./inert.js";

const MAX_FORMULAS = 500;
// As a notebook finds them: $$…$$, \[…\], an environment, $…$ and \(…\).
const FORMULA =
  /\\\$|\$\$(?<block>[^]+?)\$\$|\\\[(?<bracketed>[^]+?)\\\]|(?<whole>\\begin\{(?<name>[a-z]+\*?)\}[^]*?\\end\{\k<name>\})|\$(?<inline>(?:\\[^]|[^\\$])+)\$|\\\((?<parenthesised>[^]+?)\\\)/gi;
const COLOUR = /(?:^|[\s;{])(?:color|background(?:-color|-image)?)\s*:/;

/** Replaces the TeX in each element of the class `math`. MathJax is a part of BokehJS. */
function typeset() {
  for (const element of [...output.querySelectorAll(".math")].slice(0, MAX_FORMULAS)) {
    const tex = element.textContent;
    const { tex2svg } = Bokeh.require("models/text/mathjax");
    const drawn = tex2svg(tex, { display: !element.matches("span.inline") }).querySelector("svg");
    const error = drawn.querySelector("[data-mjx-error]")?.getAttribute("data-mjx-error");
    drawn.setAttribute("aria-label", tex);
    if (error) element.replaceChildren(create("code", { textContent: tex }), ` (not typeset: ${error})`);
    else element.replaceChildren(inertNodes(drawn.outerHTML).content);
  }
}

function html(markup) {
  const { content, hadScripts } = inertNodes(markup);
  output.replaceChildren(content);
  // Colours that an output chooses, such as a Styler's, were chosen for black on white.
  const styles = Array.from(output.querySelectorAll("style, [style]"), (element) =>
    element.localName === "style"
      ? element.textContent
      : Element.prototype.getAttribute.call(element, "style"),
  );
  output.classList.toggle(
    "on-white",
    styles.some((style) => COLOUR.test(style)),
  );
  if (!hadScripts) return;
  if (output.innerText.trim() || output.querySelector("img, svg"))
    return "Its scripts and frames are not run here.";
  throw new Error("This output needs scripts or frames of its own, which are not run here.");
}

function markdown(markup) {
  const remark = html(markup);
  if (window.Bokeh?.require) typeset();
  return remark;
}

/** Cuts LaTeX into strings of text, and formulas as `{tex, isInline}`. */
export function splitLatex(text) {
  const parts = [];
  let done = 0;
  for (const { 0: match, index, groups } of text.matchAll(FORMULA)) {
    const inline = groups.inline ?? groups.parenthesised;
    const tex = inline ?? groups.block ?? groups.bracketed ?? groups.whole;
    parts.push(text.slice(done, index), tex ? { tex, isInline: Boolean(inline) } : "$");
    done = index + match.length;
  }
  return [...parts, text.slice(done)];
}

function latex(text) {
  const formula = ({ tex, isInline }) =>
    create("span", { className: isInline ? "math inline" : "math", textContent: tex });
  output.replaceChildren(...splitLatex(text).map((part) => (part.tex ? formula(part) : part)));
  typeset();
}

function svg(markup) {
  // As a picture it can neither run nor fetch. It needs the namespace, which people leave out.
  const namespace = '<svg xmlns="http://www.w3.org/2000/svg"';
  const whole = /<svg[^>]{0,4096}\sxmlns\s*=/.test(markup) ? markup : markup.replace("<svg", namespace);
  const src = `data:image/svg+xml,${encodeURIComponent(whole)}`;
  output.replaceChildren(create("img", { src, alt: "A drawing", className: "on-white" }));
}

export const draw = (content, kind) => ({ html, markdown, latex, svg })[kind](content);
