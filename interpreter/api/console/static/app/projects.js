// Projects' names, and the one that the operator has chosen to work in.

import { h, keyedList } from "../shared/dom.js";
import { unmasked } from "../shared/words.js";

const KEY = "cellblock-project";

export function projectChooser({ api, identity, may }, onChoice) {
  let names = new Map([[identity.project_id, identity.project_name]]);
  let chosen = (may("operate") && sessionStorage.getItem(KEY)) || identity.project_id;
  const onchange = () => {
    sessionStorage.setItem(KEY, (chosen = element.value));
    onChoice();
  };
  const element = h("select", { "aria-label": "Project", hidden: true, onchange });
  const option = ([id, name]) => ({ element: h("option", { value: id }, name) });
  const draw = keyedList(element, option, ([id]) => id);

  async function refresh() {
    if (!may("operate")) return;
    const projects = await api.getAll("v1/projects?limit=1000");
    names = new Map(projects.map(({ id, org, name }) => [id, id === "default" ? name : `${org} / ${name}`]));
    if (!names.has(chosen)) chosen = identity.project_id;
    draw([...names]);
    // Setting it would undo a choice that is being made in the open list.
    if (element.value !== chosen) element.value = chosen;
    element.hidden = names.size < 2;
  }

  return { element, refresh, chosen: () => chosen, nameOf: (id) => unmasked(names.get(id) ?? id) };
}
