// One approval: who asks to run what and where, what its dry run did and did not show, and the decision.

import { path } from "../shared/api.js";
import { codeBlock } from "../shared/code.js";
import { button, fill, h, onChange } from "../shared/dom.js";
import { badge, fileChanges, remark } from "../shared/marks.js";
import { clock, person, unmasked } from "../shared/words.js";
import { Outputs } from "../transcript/outputs.js";
import { action, complain } from "./alerts.js";
import { sessionLink, sessionTitle } from "./sessions.js";

const TITLES = { execution: "A cell", command: "A command", request: "An outbound request" };
const STALE =
  "This dry run is out of date: the session has changed since, so the code may now do something else.";
// Longer than any double click.
const SETTLE_MS = 1000;

const unchecked = (items) =>
  h(
    "div.unchecked",
    {},
    h("h3", {}, "Not looked at"),
    h(
      "ul",
      {},
      items.map((item) => h("li", {}, item)),
    ),
  );

function outputsOf(api, preview) {
  const outputs = new Outputs(api);
  for (const output of preview.outputs) outputs.add(output);
  if (!preview.outputs.length && preview.text) outputs.write("stdout", preview.text);
  outputs.paint();
  return outputs.element;
}

function previewParts(api, preview, again) {
  if (!preview) return [remark("The dry run is under way. Nothing has been looked at yet.")];
  if (!preview.status)
    return [h("p.note", {}, preview.text), unchecked(["Anything that the code would do."]), again];
  const until = preview.status === "ok" ? "" : ", up to where it stopped";
  const none = preview.files_complete
    ? `No file in the workspace changed${until}.`
    : "It is not known which files would change.";
  return [
    h(
      "div.row",
      {},
      h("h3", {}, "Dry run"),
      badge(preview.status),
      h("small.grow", {}, "On a copy of the session"),
      again,
    ),
    preview.is_stale && h("p.note.bad", { role: "status" }, STALE),
    outputsOf(api, preview),
    fileChanges(preview.files, { isDryRun: true, mayFold: false }) ?? remark(none),
    unchecked(preview.unchecked),
  ];
}

/** A button that can be put out of use for a moment. Doing so again makes the moment longer. */
function pausable(element) {
  let timer;
  const pause = () => {
    element.disabled = true;
    clearTimeout(timer);
    timer = setTimeout(() => (element.disabled = false), SETTLE_MS);
  };
  return { element, pause };
}

export function approvalCard({ api, refresh, projects }, approval) {
  const { id, kind, session_id, requested_by: asker } = approval;
  const route = path`v1/approvals/${id}`;
  const where = h("a", { href: sessionLink(session_id) }, session_id.slice(0, 8));
  const comment = h("input.grow", {
    placeholder: "Comment, optional",
    "aria-label": "Comment",
    maxlength: 1024,
  });
  const [origin, previewBox] = [h("p.origin"), h("div.stack")];
  let shown;

  /** Sends the decision. The server refuses an approval if the dry run that was shown as current no longer is. */
  async function decide(verdict) {
    const preview_id = shown?.is_stale ? null : shown?.id;
    try {
      await api.post(`${route}/${verdict}`, { comment: comment.value.trim() || null, preview_id });
      element.closest("main")?.focus();
      element.inert = true;
    } finally {
      refresh();
    }
  }

  function runAgain() {
    drawPreview(null);
    api.post(`${route}/preview`).catch(complain).finally(refresh);
  }

  const approve = pausable(action("Approve", () => decide("approve"), ".primary"));
  const reject = pausable(action("Reject", () => decide("reject"), ".danger"));
  const again = button("Run it again", runAgain, ".link", { hidden: true });
  const drawPreview = onChange((preview) => {
    shown = preview;
    approve.pause();
    fill(
      previewBox,
      kind === "request" ? unchecked(["The request's headers and body."]) : previewParts(api, preview, again),
    );
  });
  const drawOrigin = onChange((project) => {
    const sender = asker ? person(asker) : "code in the background";
    fill(
      origin,
      "From ",
      h("strong", {}, sender),
      ", in the project ",
      h("strong", {}, project),
      `, at ${clock(approval.created_at)}`,
    );
  });
  api.get(path`v1/sessions/${session_id}`).then((session) => {
    fill(where, sessionTitle(session));
    again.hidden = !session.saves_memory;
  }, console.warn);

  const element = h(
    "li.card.stack",
    {},
    h(
      "div.row",
      {},
      h("h2.grow", {}, `${TITLES[kind] ?? kind} in `, where),
      h("small", {}, `Expires ${clock(approval.expires_at)}`),
    ),
    origin,
    h("p.note.waiting", {}, `Held: ${unmasked(approval.reason)}`),
    codeBlock(approval.request ?? approval.code ?? "", kind === "execution" ? "python" : null, {
      mayFold: false,
    }),
    previewBox,
    h("div.row", {}, comment, reject.element, approve.element),
  );
  const update = (latest) => {
    drawOrigin(projects.nameOf(latest.project_id));
    drawPreview(latest.preview);
  };
  return { element, update, approve, reject };
}
