// Locks the frame against what a library could be made to do by a figure's data: run code, or parse markup.

import { create, head } from "./document.js";

// None of these loads or opens anything that the frame's policy does not stop.
const HARMLESS_TAGS =
  `b br button code div em font h[1-6] hr i img input label li ol option p pre select small span strong
  style sub sup table tbody td textarea th thead tr u ul`.split(/\s+/);
const OTHER_TAG = new RegExp(`<(?!/?(?:${HARMLESS_TAGS.join("|")})[\\t\\n\\f\\r />])`, "gi");
let isLocked = false;

/** Escapes every tag but those. It works on the text, so that it holds wherever that is parsed. */
export const escapeOtherTags = (html) => html.replace(OTHER_TAG, "&lt;");

/** After this, no script loads, no string runs as code, and any other tag that a library writes stays text. */
export function lock() {
  if (isLocked) return;
  isLocked = true;
  window.trustedTypes?.createPolicy("default", { createHTML: escapeOtherTags });
  const content = "script-src 'none'; require-trusted-types-for 'script'";
  head.append(create("meta", { httpEquiv: "Content-Security-Policy", content }));
}
