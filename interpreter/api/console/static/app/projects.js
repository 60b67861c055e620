// Projects' names, and the one that the operator or a signed-in user has chosen to work in.

import { h, keyedList } from "../shared/dom.js";
import { unmasked } from "../shared/words.js";

const KEY = "cellblock-project";

export const projectLabel = (id, org, name) => unmasked(id === "default" ? name : `${org} / ${name}`);

export function projectChooser({ api, identity, may, switchProject }, onChoice) {
  let names = new Map([
    [identity.project_id, identity.project_name],
    ...identity.projects.map((own) => [
      own.project_id,
      projectLabel(own.project_id, own.org, own.project_name),
    ]),
  ]);
  let chosen = (may("operate") && sessionStorage.getItem(KEY)) || identity.project_id;
  const draws = [];
  const drawAll = () => draws.forEach((draw) => draw());

  function choose(id) {
    // A user's roles differ from project to project.
    if (!may("operate")) return switchProject(id);
    sessionStorage.setItem(KEY, (chosen = id));
    drawAll();
    onChoice();
  }

  /** A new list to choose from. All of them show the same choice. */
  function select() {
    const element = h("select", {
      "aria-label": "Project",
      hidden: true,
      onchange: () => choose(element.value),
    });
    const option = ([id, name]) => ({ element: h("option", { value: id }, name) });
    const drawOptions = keyedList(element, option, ([id]) => id);
    draws.push(() => {
      drawOptions([...names]);
      // Setting it would undo a choice that is being made in the open list.
      if (element.value !== chosen) element.value = chosen;
      element.hidden = names.size < 2;
    });
    drawAll();
    return element;
  }

  async function refresh() {
    if (!may("operate")) return;
    const projects = await api.getAll("v1/projects?limit=1000");
    names = new Map(projects.map(({ id, org, name }) => [id, projectLabel(id, org, name)]));
    if (names.has(chosen)) drawAll();
    else choose(identity.project_id);
  }

  return { select, choose, refresh, chosen: () => chosen, nameOf: (id) => unmasked(names.get(id) ?? id) };
}
