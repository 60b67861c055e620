// ANSI's "select graphic rendition", from its numbers to CSS. Only numbers reach the CSS.

const FLAGS = { 1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "inverse" };
const UNFLAGS = { 22: ["bold", "dim"], 23: ["italic"], 24: ["underline"], 27: ["inverse"] };

const rgb = (...levels) => `rgb(${levels.map((level) => Math.min(level ?? 0, 255)).join(" ")})`;

function indexed(index = 0) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index > 231) return rgb(...Array(3).fill(8 + 10 * (index - 232)));
  const level = (step) => Math.floor((index - 16) / step) % 6;
  return rgb(...[36, 6, 1].map((step) => level(step) && 55 + 40 * level(step)));
}

function extended(numbers) {
  return numbers.shift() === 5
    ? indexed(numbers.shift())
    : rgb(numbers.shift(), numbers.shift(), numbers.shift());
}

/** The pen after `parameters`, such as "1;31". A new one is `{}`. */
export function restyle(before, parameters) {
  let pen = { ...before };
  const numbers = parameters.split(/;|:+/).map((digits) => parseInt(digits) || 0);
  while (numbers.length) {
    const code = numbers.shift();
    const layer = { 3: "ink", 9: "ink", 4: "paper", 10: "paper" }[Math.floor(code / 10)];
    if (code === 0) pen = {};
    else if (code in FLAGS) pen[FLAGS[code]] = true;
    else if (code in UNFLAGS) for (const flag of UNFLAGS[code]) delete pen[flag];
    else if (layer && code % 10 === 9) delete pen[layer];
    else if (layer) pen[layer] = code % 10 === 8 ? extended(numbers) : indexed(code % 10);
  }
  return pen;
}

// Programs choose colours for one kind of background, and the page may have the other.
const legible = (ink) => `light-dark(oklch(from ${ink} min(l, .5) c h), oklch(from ${ink} max(l, .72) c h))`;
const contrasting = (paper) => `oklch(from ${paper} clamp(0, (.62 - l) * 999, 1) 0 0)`;

export function css(pen) {
  const [ink, paper] = pen.inverse ? [pen.paper, pen.ink ?? "var(--text)"] : [pen.ink, pen.paper];
  return [
    paper ? `background:${paper};color:${contrasting(paper)}` : ink && `color:${legible(ink)}`,
    pen.bold && "font-weight:600",
    pen.dim && "opacity:.7",
    pen.italic && "font-style:italic",
    pen.underline && "text-decoration:underline",
  ]
    .filter(Boolean)
    .join(";");
}
