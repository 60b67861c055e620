// Light or dark: the system's choice, until the user makes another.

import { button } from "../shared/dom.js";

const KEY = "cellblock-theme";
const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(KEY) ?? "";
}

export function themeButton() {
  const toggle = () => {
    const next = (localStorage.getItem(KEY) ?? systemTheme()) === "dark" ? "light" : "dark";
    if (next === systemTheme()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, next);
    applyTheme();
  };
  return button("◐", toggle, ".plain", {
    "aria-label": "Switch between light and dark",
    title: "Light or dark",
  });
}
