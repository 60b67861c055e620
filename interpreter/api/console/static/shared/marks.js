// Small pieces that the transcript, the timeline and approvals all show.

import { button, fill, h } from "./dom.js";
import { bytes, count, spoken, tone, unmasked } from "./words.js";

const FOLDED_FILES = 40;
// In the order in which they are listed.
const SIGNS = { deleted: "−", modified: "~", created: "+" };

export const badge = (status, cause) =>
  h(`span.badge.${tone(status)}`, {}, spoken(cause && cause !== status ? `${status}: ${cause}` : status));

export const remark = (text) => h("p.remark", {}, text);

const chip = ({ path, size, change }) =>
  h(
    "li",
    { "data-change": change, title: change === "deleted" ? change : `${change}, ${bytes(size)}` },
    h("b", { role: "img", "aria-label": change }, SIGNS[change]),
    unmasked(path).replaceAll("\n", "‹U+000A›"),
  );

/** Changed files, deletions first. Those of a dry run are marked as what would change. */
export function fileChanges(files, { isDryRun = false, mayFold = true } = {}) {
  if (!files.length) return null;
  const kinds = Object.keys(SIGNS).map((kind) => files.filter(({ change }) => change === kind));
  const totals = kinds
    .filter((kind) => kind.length)
    .map((kind) => `${count(kind.length, "file")} ${isDryRun ? "would be " : ""}${kind[0].change}`);
  const summary = totals.join(", ");
  const list = h("ul.changes", { "aria-label": summary });
  const show = (most) =>
    fill(list, kinds.flat().slice(0, most).map(chip), files.length > most && h("li", {}, more));
  const more = button(`Show all ${count(files.length, "file")}`, () => show(Infinity), ".link");
  const needsSummary = isDryRun || files.length > FOLDED_FILES;
  return h("div.file-changes", {}, needsSummary && remark(summary), show(mayFold ? FOLDED_FILES : Infinity));
}
