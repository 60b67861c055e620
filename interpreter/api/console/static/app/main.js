// Signing in. The token lives in the tab's session storage, and never in the address bar.

import { Api } from "../shared/api.js";
import { fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { field } from "./dialogs.js";
import { brand, shell } from "./shell.js";
import { applyTheme } from "./theme.js";

// Servers under different base paths share one storage.
const KEY = `cellblock-token ${location.pathname}`;
const RETRY_MS = 2000;

/** Whether there was one. */
function takeTokenFromAddress() {
  const [fragment, query] = [location.hash, location.search].map(
    (part) => new URLSearchParams(part.slice(1)),
  );
  const token = fragment.get("token") ?? query.get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname + (fragment.has("token") ? "" : location.hash));
  sessionStorage.setItem(KEY, token);
  return true;
}

/** With a reason, the token has ended and the user did not choose to leave, so drafts are kept. */
function signOut(why = "") {
  if (why) sessionStorage.removeItem(KEY);
  else sessionStorage.clear();
  sessionStorage.setItem("cellblock-why", why);
  location.reload();
}

function askForToken(why) {
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, token.value.trim());
    start();
  };
  const form = h(
    "form.card.sign-in",
    { onsubmit },
    brand("h1"),
    field("Token", token),
    why ? h("p.note.bad", { role: "alert" }, why) : null,
    h("button.primary", {}, "Sign in"),
    h("small", {}, "The operator's is in the file operator-token, in the server's data folder."),
  );
  fill(document.body, h("main.centred", {}, form));
  token.focus();
}

async function start() {
  const token = sessionStorage.getItem(KEY);
  if (!token) return askForToken(sessionStorage.getItem("cellblock-why"));
  const api = new Api(token);
  let identity;
  try {
    identity = await api.get("v1/identity");
  } catch (error) {
    if (error.status === 401) {
      sessionStorage.removeItem(KEY);
      return askForToken(explain(error));
    }
    fill(
      document.body,
      h("main.centred", {}, h("p.note.waiting", { role: "status" }, `${explain(error)} Trying again…`)),
    );
    return setTimeout(start, RETRY_MS);
  }
  shell({ api, identity, may: (permission) => identity.permissions.includes(permission), signOut });
}

addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
takeTokenFromAddress();
applyTheme();
start();
