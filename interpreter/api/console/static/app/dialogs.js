// Questions.

import { button, fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { complain } from "./alerts.js";

export const field = (label, control) => h("label.field", {}, label, control);

/** Gives what `submit(values)` gave, or undefined if the user cancels. A refusal leaves the form open. */
export function ask({ title, body, verb, isDangerous, submit }) {
  return new Promise((resolve) => {
    const refusal = h("p.note.bad", { role: "alert", hidden: true });
    const progress = h("small.grow", { role: "status" });
    const cancel = button("Cancel", () => dialog.close());
    const confirm = h(isDangerous ? "button.danger" : "button.primary", {}, verb);
    const setSent = (isSent) => {
      cancel.disabled = confirm.disabled = isSent;
      dialog.setAttribute("closedby", isSent ? "none" : "closerequest");
      fill(progress, isSent && "Under way. It is too late to cancel.");
    };
    const onsubmit = async (event) => {
      event.preventDefault();
      refusal.hidden = true;
      setSent(true);
      try {
        resolve(await submit(Object.fromEntries(new FormData(event.target))));
        dialog.close();
      } catch (error) {
        setSent(false);
        fill(refusal, explain(error)).hidden = false;
        // A browser that does not know `closedby` lets Escape close it all the same.
        if (!dialog.open) resolve(complain(error));
      }
    };
    const onclose = () => {
      dialog.remove();
      if (!cancel.disabled) resolve();
    };
    const buttons = h("div.buttons", {}, progress, cancel, confirm);
    const form = h("form", { onsubmit }, h("h2", {}, title), body, refusal, buttons);
    const dialog = h("dialog.card", { "aria-label": title, onclose }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}
