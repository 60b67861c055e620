// A project's policy, in an editor that has the server check it as it is typed.

import { action } from "../app/alerts.js";
import { ask } from "../app/dialogs.js";
import { textEditor } from "../app/editor.js";
import { refresher } from "../app/polling.js";
import { path } from "../shared/api.js";
import { button, fill, h } from "../shared/dom.js";
import { explain } from "../shared/errors.js";
import { unmasked } from "../shared/words.js";
import { showCredential } from "./parts.js";

const asText = (policy) => JSON.stringify(policy, null, 2);

export function policyPage({ api, may, project, projects }, signal) {
  const [route, mayEdit, draftKey] = [
    path`v1/projects/${project}`,
    may("operate"),
    `cellblock-policy ${project}`,
  ];
  const label = h("span.unseen", { id: "policy-label" }, "Policy");
  const verdict = h("div.stack", { role: "status" });
  /** The stored policy that the text was made from. */
  let basis;
  const editor = textEditor({ label, isReadOnly: !mayEdit, onChange }, signal);
  const checkSoon = refresher(check, signal);

  function onChange() {
    if (!mayEdit || basis === undefined) return;
    save.disabled = true;
    if (editor.text === basis) sessionStorage.removeItem(draftKey);
    else sessionStorage.setItem(draftKey, JSON.stringify({ basis, text: editor.text }));
    checkSoon();
  }

  function problemLine({ message, line }) {
    const goThere = line && button(`Line ${line}`, () => editor.goTo(line), ".link");
    return h("p.note.bad", {}, goThere, goThere && " ", unmasked(message));
  }

  /** Gives the policy that the text stands for, or null. */
  async function check() {
    const { text } = editor;
    if (!mayEdit || basis === undefined) return null;
    const { policy, problems } = await api
      .post("v1/policy-checks", { text })
      .catch((error) => ({ policy: null, problems: [{ message: explain(error) }] }));
    if (text !== editor.text) return null;
    const isNew = policy !== null && asText(policy) !== basis;
    const state = isNew ? "This policy is valid, and not yet saved." : "This policy is in force.";
    fill(verdict, policy ? h(isNew ? "p.note.waiting" : "p.note", {}, state) : problems.map(problemLine));
    editor.problems = problems;
    save.disabled = !isNew;
    return policy;
  }

  function show(policy) {
    editor.text = basis = asText(policy);
    onChange();
  }

  const stored = async () => (await api.get(route)).policy;
  const revert = action("Revert", async () => show(await stored()));
  const save = action("Save", saveText, ".primary", { disabled: true });

  async function saveText() {
    const policy = await check();
    if (!policy) return;
    const submit = async () => show((await api.put(`${route}/policy`, policy)).policy);
    if (asText(await stored()) === basis) return submit();
    const body = h("p", {}, "Someone has changed this policy since you began. Saving replaces their change.");
    await ask({ title: "Replace a newer policy?", body, verb: "Replace", isDangerous: true, submit });
  }

  const showKey = async () => {
    const { key } = await api.get(`${route}/alert-key`);
    showCredential(
      "The key that signs alerts",
      "A webhook checks each alert with it, as Standard Webhooks has it.",
      key,
    );
  };

  /** Follows the stored policy for as long as nothing has been typed. */
  async function refresh() {
    const policy = await stored();
    const draft = basis === undefined && mayEdit && JSON.parse(sessionStorage.getItem(draftKey));
    if (draft) [basis, editor.text] = [draft.basis, draft.text];
    else if (basis === undefined || (editor.text === basis && asText(policy) !== basis)) show(policy);
  }

  const how = mayEdit
    ? "Write JSON or TOML. It holds as soon as it is saved."
    : "Only the operator can change it.";
  return {
    about: `The rules, quotas and alerts of ${projects.nameOf(project)}. ${how}`,
    tools: mayEdit && [action("Alert key", showKey), revert, save],
    body: h("div.stack", {}, label, verdict, h("div.card.policy", {}, editor.element)),
    refresh,
  };
}
