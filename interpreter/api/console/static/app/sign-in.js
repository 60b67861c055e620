// The page for signing in: at the company's provider, by the code flow with PKCE, or with a token.

import { fetchOrThrow } from "../shared/api.js";
import { fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { field } from "./dialogs.js";
import { brand } from "./shell.js";

const PENDING = `cellblock-sign-in ${location.pathname}`;
const ORG = `cellblock-org ${location.pathname}`;

async function post(route, body) {
  const headers = { "Content-Type": "application/json" };
  return (await fetchOrThrow(route, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

async function goToProvider(org) {
  const { url, state, code_verifier } = await post("v1/sign-in", { org: org || null });
  sessionStorage.setItem(PENDING, JSON.stringify({ state, code_verifier, page: location.hash }));
  localStorage.setItem(ORG, org);
  location.assign(url);
}

/** Gives the token of the sign-in that the address finishes, or null if it finishes none. */
export async function finishSignIn() {
  const answer = new URLSearchParams(location.hash.slice(1));
  if (!answer.has("state")) return null;
  const { state, code_verifier, page = "" } = JSON.parse(sessionStorage.getItem(PENDING) ?? "{}");
  sessionStorage.removeItem(PENDING);
  history.replaceState(null, "", location.pathname + page);
  // Or a link could sign its reader in as someone else.
  if (answer.get("state") !== state)
    throw new Error("That sign-in was not begun in this tab. Sign in again.");
  if (!answer.has("code")) throw new Error(`The provider did not sign you in: ${answer.get("error")}`);
  return (await post("v1/sign-in/token", { state, code_verifier, code: answer.get("code") })).token;
}

function providerForm({ has_default, has_organisations }, refusal) {
  const org = h("input", {
    required: !has_default,
    placeholder: has_default && "Optional",
    autocomplete: "organization",
    value: localStorage.getItem(ORG),
  });
  const onsubmit = (event) => {
    event.preventDefault();
    goToProvider(has_organisations ? org.value.trim() : "").catch((error) => {
      fill(refusal, explain(error)).hidden = false;
    });
  };
  return h(
    "form.stack",
    { onsubmit },
    has_organisations && field("Organisation", org),
    h("button.primary", {}, "Sign in with your account"),
    h("small.or", {}, "or with a token"),
  );
}

export async function showSignIn(why, onToken) {
  const options = await fetchOrThrow("v1/sign-in").then(
    (reply) => reply.json(),
    () => ({}),
  );
  const hasProvider = options.has_default || options.has_organisations;
  const refusal = h("p.note.bad", { role: "alert", hidden: !why }, why);
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    onToken(token.value.trim());
  };
  const card = h(
    "div.card.sign-in",
    {},
    brand("h1"),
    refusal,
    hasProvider && providerForm(options, refusal),
    h(
      "form.stack",
      { onsubmit },
      field("Token", token),
      h(hasProvider ? "button" : "button.primary", {}, "Sign in"),
      h("small", {}, "The operator's is in the file operator-token, in the server's data folder."),
    ),
  );
  fill(document.body, h("main.centred", {}, card));
  card.querySelector("input, button").focus();
}
