// What the admin pages are made of: tables, forms, and the dialog that shows a new credential.

import { action } from "../app/alerts.js";
import { ask, field } from "../app/dialogs.js";
import { button, copyText, fill, h, onChange } from "../shared/dom.js";
import { clock, unmasked } from "../shared/words.js";

/** `columns` has each heading's function, which makes an item's cell. A heading that ends in `#` is of numbers. */
export function table(label, columns, none) {
  const kinds = Object.keys(columns).map((name) =>
    name.endsWith("#") ? ".number" : name === "Actions" ? ".actions" : "",
  );
  const headings = Object.keys(columns).map((name, at) =>
    h(
      `th${kinds[at]}`,
      { scope: "col" },
      name === "Actions" ? h("span.unseen", {}, name) : name.replace(/#$/, ""),
    ),
  );
  const rows = h("tbody");
  const empty = h("p.empty", { hidden: true }, none);
  const cell = (item) => (make, at) => {
    const content = make(item) ?? "—";
    return h(`td${kinds[at]}`, {}, typeof content === "string" ? unmasked(content) : content);
  };
  const draw = onChange((items) => {
    fill(
      rows,
      items.map((item) => h("tr", {}, Object.values(columns).map(cell(item)))),
    );
    empty.hidden = items.length > 0;
  });
  const grid = h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headings)), rows);
  return { element: h("div.card.table", { tabindex: 0 }, grid, empty), draw };
}

export const when = (time) => time && clock(time);
export const mark = (text, tone) => h(`span.badge.${tone}`, {}, text);
export const input = (label, name, attributes = {}) => field(label, h("input", { name, ...attributes }));

/** `options` are pairs of a value and its words. */
export const choice = (label, name, options) =>
  field(
    label,
    h(
      "select",
      { name },
      options.map(([value, words]) => h("option", { value }, words)),
    ),
  );

/** A button that opens a form, and brings the page up to date once that has been sent. */
export function formButton({ refreshPage, refresh }, label, style, form, then) {
  return action(
    label,
    async () => {
      const outcome = await ask(form());
      refreshPage();
      refresh();
      if (outcome) await then?.(outcome);
    },
    style,
  );
}

/** A button in a row that asks before it does what cannot be undone. */
export function dangerButton(context, verb, name, warning, submit) {
  const form = () => ({
    title: `${verb} ${unmasked(name)}?`,
    body: h("p", {}, warning),
    verb,
    isDangerous: true,
    submit,
  });
  const element = formButton(context, verb, ".link.danger", form);
  element.ariaLabel = `${verb} ${name}`;
  return element;
}

export function showCredential(title, note, value) {
  const copy = button("Copy", () => fill(copy, copyText(value) ? "Copied" : "Select it to copy"));
  const done = button("Done", () => dialog.close(), ".primary");
  const parts = [
    h("h2", {}, title),
    h("p", {}, note),
    h("pre.code", {}, value),
    h("div.buttons", {}, copy, done),
  ];
  const dialog = h(
    "dialog.card",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("div.stack", {}, parts),
  );
  document.body.append(dialog);
  dialog.showModal();
}
