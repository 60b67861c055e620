// All of the page is built here, from elements and text nodes. No string is ever parsed as markup.

/** `h("a.wide", {href, onclick}, "text", child)`. Attributes and children that are null or false are left out. */
export function h(description, attributes = {}, ...children) {
  const [tag, ...classes] = description.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(isPresent));
  return element;
}

export function button(label, onclick, style = "", attributes = {}) {
  return h(`button${style}`, { type: "button", onclick, ...attributes }, label);
}

/** As `fill`, but children that stay are not touched: that would reload a frame, and lose the focus. */
export function reconcile(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** A list whose rows last from one refresh to the next. `make(item)` gives `{element, update?}`. */
export function keyedList(parent, make, keyOf = (item) => item.id) {
  let rows = new Map();
  return (items) => {
    rows = new Map(items.map((item) => [keyOf(item), rows.get(keyOf(item)) ?? make(item)]));
    for (const item of items) rows.get(keyOf(item)).update?.(item);
    reconcile(
      parent,
      Array.from(rows.values(), (row) => row.element),
    );
  };
}

/** Draws again only if `value` has changed, so that a selection outlasts a poll. */
export function onChange(draw) {
  let drawn;
  return (value) => {
    const key = JSON.stringify(value);
    if (key !== drawn) draw(value);
    drawn = key;
  };
}

export function download(url, name) {
  h("a", { href: url, download: name }).click();
}

export function saveBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  download(url, name);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** `navigator.clipboard` is missing where the server is reached by plain HTTP. */
export function copyText(text) {
  const oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("copy", oncopy, true);
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", oncopy, true);
  return isCopied;
}
