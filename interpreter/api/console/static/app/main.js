// The console's start. The token lives in the tab's session storage, and never in the address bar.

import { Api } from "../shared/api.js";
import { fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { shell } from "./shell.js";
import { finishSignIn, showSignIn } from "./sign-in.js";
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
function forgetToken(why = "") {
  if (why) sessionStorage.removeItem(KEY);
  else sessionStorage.clear();
  sessionStorage.setItem("cellblock-why", why);
  location.reload();
}

function useToken(token) {
  sessionStorage.setItem(KEY, token);
  start();
}

function open(api, identity) {
  // Only a user's sign-in reaches several projects.
  const isSignedIn = Boolean(identity.user && (identity.projects.length || identity.role === "operator"));
  const signOut = async (why) => {
    if (isSignedIn && !why) await api.request("DELETE", "v1/sign-in").catch(() => {});
    forgetToken(why);
  };
  const switchProject = (id) => {
    sessionStorage.setItem(KEY, `${api.token.split("~")[0]}~${id}`);
    if (!location.hash.startsWith("#/admin")) history.replaceState(null, "", location.pathname);
    location.reload();
  };
  const may = (permission) => identity.permissions.includes(permission);
  shell({ api, identity, may, isSignedIn, signOut, switchProject });
}

async function start() {
  const token = sessionStorage.getItem(KEY);
  if (!token) return showSignIn(sessionStorage.getItem("cellblock-why"), useToken);
  const api = new Api(token);
  let identity;
  try {
    identity = await api.get("v1/identity");
  } catch (error) {
    // The user has lost the project that they had chosen, and may have others.
    if (error.code === "project_not_found" && token.includes("~")) return useToken(token.split("~")[0]);
    if (error.status === 401 || ["no_grant", "user_removed"].includes(error.code)) {
      sessionStorage.removeItem(KEY);
      return showSignIn(explain(error), useToken);
    }
    fill(
      document.body,
      h("main.centred", {}, h("p.note.waiting", { role: "status" }, `${explain(error)} Trying again…`)),
    );
    return setTimeout(start, RETRY_MS);
  }
  open(api, identity);
}

addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
takeTokenFromAddress();
applyTheme();
finishSignIn().then(
  (token) => (token ? useToken(token) : start()),
  (error) => (sessionStorage.getItem(KEY) ? start() : showSignIn(explain(error), useToken)),
);
