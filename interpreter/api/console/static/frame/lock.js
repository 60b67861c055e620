// Locks the frame against what a library could be made to do by a figure's data: run code, or parse markup.

import { create, head } from "./document.js";

const HARMLESS_TAGS =
  "b|br|code|div|em|font|h[1-6]|hr|i|img|label|li|ol|p|pre|small|span|strong|sub|sup|table|tbody|td|th|thead|tr|u|ul";
const OTHER_TAG = new RegExp(`<(?!/?(?:${HARMLESS_TAGS})[\\s/>])`, "gi");
let isLocked = false;

/** After this, no script loads, no string runs as code, and any other tag that a library writes stays text. */
export function lock() {
  if (isLocked) return;
  isLocked = true;
  window.trustedTypes?.createPolicy("default", { createHTML: (html) => html.replace(OTHER_TAG, "&lt;") });
  const content = "script-src 'none'; require-trusted-types-for 'script'";
  head.append(create("meta", { httpEquiv: "Content-Security-Policy", content }));
}
