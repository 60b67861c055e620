// The errors of what the user has just tried.

import { button, fill, h } from "../shared/dom.js";
import { explain, isOutage } from "../shared/errors.js";

const TIME_TO_READ_MS = 4000;
let outageShownAt = Infinity;

export const alerts = h("div.alerts", { role: "alert" });

export function clearAlerts() {
  outageShownAt = Infinity;
  fill(alerts);
}

export function complain(error) {
  outageShownAt = isOutage(error) ? performance.now() : Infinity;
  fill(alerts, h("span.grow", {}, explain(error)), button("Dismiss", clearAlerts, ".link"));
}

/** Takes down the news that the server is away. */
export function noteServerAnswered() {
  if (performance.now() - outageShownAt > TIME_TO_READ_MS) clearAlerts();
}

/** A button that shows its action's refusal, and cannot be pressed twice at once. It keeps the focus meanwhile. */
export function action(label, work, style = "", attributes = {}) {
  const element = button(label, press, style, attributes);
  async function press() {
    if (element.ariaDisabled) return;
    element.ariaDisabled = "true";
    clearAlerts();
    try {
      await work();
    } catch (error) {
      complain(error);
    }
    element.ariaDisabled = null;
  }
  return element;
}
