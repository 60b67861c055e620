// The first kernel's variables.

import { fill, h, onChange } from "../shared/dom.js";
import { unmasked } from "../shared/words.js";

const row = ({ name, type, preview }) =>
  h(
    "li",
    {},
    h("strong", {}, unmasked(name)),
    h("small", {}, unmasked(type)),
    h("code", {}, unmasked(preview)),
  );

export function variablesPanel({ api }, view) {
  const element = h("div");
  const draw = onChange((items) => {
    fill(
      element,
      items.length ? h("ul.variables", {}, items.map(row)) : h("p.empty", {}, "No variables yet"),
    );
  });
  return { element, refresh: async () => draw((await api.get(`${view.route}/variables?wake=false`)).items) };
}
