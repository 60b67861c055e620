// The frame's policy stops scripts and fetches. This removes what a policy cannot stop:
// navigation, and the look-ups and connections that a browser makes ahead of one.

const REMOVED =
  "script, meta, link, base, iframe, frame, frameset, object, embed, portal, fencedframe, template";
const ANIMATIONS = "set, animate";
const LINK_ATTRIBUTES = ["href", "xlink:href"];

export function disarmLinks(root) {
  for (const link of root.querySelectorAll("a, area")) {
    const target = LINK_ATTRIBUTES.map((name) => link.getAttribute(name)).find(Boolean);
    for (const name of LINK_ATTRIBUTES) link.removeAttribute(name);
    if (/^https?:/i.test(target?.trim())) {
      link.setAttribute("data-link", target);
      link.setAttribute("role", "link");
      link.setAttribute("tabindex", 0);
    }
  }
}

/** Parsed once, where nothing loads. It is never turned back into text, which could parse differently. */
export function inertNodes(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const { content } = template;
  const hadScripts = content.querySelector("script, iframe") !== null;
  // A form's fields can hide its own methods.
  const remove = (element) => Element.prototype.remove.call(element);
  content.querySelectorAll(REMOVED).forEach(remove);
  for (const animation of content.querySelectorAll(ANIMATIONS)) {
    if (/href/i.test(animation.getAttribute("attributeName"))) remove(animation);
  }
  disarmLinks(content);
  return { content, hadScripts };
}
