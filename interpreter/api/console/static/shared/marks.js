// Small pieces that the transcript, the timeline and approvals all show.

import { h } from "./dom.js";
import { bytes, count, spoken, tone, unmasked } from "./words.js";

const SHOWN_FILES = 12;
const SIGNS = { created: "+", modified: "~", deleted: "−" };

export const badge = (status, cause) =>
  h(`span.badge.${tone(status)}`, {}, spoken(cause && cause !== status ? `${status}: ${cause}` : status));

export function fileChanges(files) {
  const chip = ({ path, size, change }) =>
    h(
      "li",
      { "data-change": change, title: change === "deleted" ? change : `${change}, ${bytes(size)}` },
      h("b", { role: "img", "aria-label": change }, SIGNS[change]),
      unmasked(path),
    );
  const rest = files.length - SHOWN_FILES;
  const chips = [...files.slice(0, SHOWN_FILES).map(chip), rest > 0 && h("li", {}, count(rest, "more file"))];
  return files.length > 0 && h("ul.changes", { "aria-label": "Files changed" }, chips);
}
