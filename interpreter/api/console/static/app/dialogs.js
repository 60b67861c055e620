// Questions and errors.

import { button, fill, h } from "../shared/dom.js";

export const alerts = h("div.alerts", { role: "alert" });

export function complain(message) {
  fill(
    alerts,
    h(
      "div.card",
      {},
      h("span", {}, message),
      button("Dismiss", () => fill(alerts), ".link"),
    ),
  );
}

/** A button that shows its action's refusal, and cannot be pressed twice at once. It keeps the focus meanwhile. */
export function action(label, work, style = "", attributes = {}) {
  const element = button(label, press, style, attributes);
  async function press() {
    if (element.ariaDisabled) return;
    element.ariaDisabled = "true";
    fill(alerts);
    try {
      await work();
    } catch (error) {
      complain(error.message);
    }
    element.ariaDisabled = null;
  }
  return element;
}

export const field = (label, control) => h("label.field", {}, label, control);

/** Gives what `submit(values)` gave, or undefined if the user cancels. A refusal leaves the form open. */
export function ask({ title, body, verb, isDangerous, submit }) {
  return new Promise((resolve) => {
    const refusal = h("p.note.bad", { role: "alert", hidden: true });
    const confirm = h(isDangerous ? "button.danger" : "button.primary", {}, verb);
    const onsubmit = async (event) => {
      event.preventDefault();
      confirm.disabled = true;
      try {
        resolve(await submit(Object.fromEntries(new FormData(event.target))));
        dialog.close();
      } catch (error) {
        fill(refusal, error.message).hidden = confirm.disabled = false;
      }
    };
    const onclose = () => {
      dialog.remove();
      resolve();
    };
    const buttons = h(
      "div.buttons",
      {},
      button("Cancel", () => dialog.close()),
      confirm,
    );
    const form = h("form", { onsubmit }, h("h2", {}, title), body, refusal, buttons);
    const dialog = h("dialog.card", { "aria-label": title, onclose }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}
