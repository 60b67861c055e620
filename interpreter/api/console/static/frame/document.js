// The frame's document. An output's ids and names can hide its own members, so these are taken first.

export const output = document.getElementById("output");
export const { head, documentElement: root } = document;
const createElement = document.createElement.bind(document);

export const create = (tag, properties) => Object.assign(createElement(tag), properties);
