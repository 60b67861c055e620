// What waits for an approver, each with what its dry run did.

import { path } from "../shared/api.js";
import { codeBlock } from "../shared/code.js";
import { fill, h, keyedList, onChange } from "../shared/dom.js";
import { badge, fileChanges } from "../shared/marks.js";
import { clock, unmasked } from "../shared/words.js";
import { Outputs } from "../transcript/outputs.js";
import { action } from "./dialogs.js";
import { sessionLink, sessionTitle } from "./sessions.js";

const TITLES = { execution: "A cell", command: "A command", request: "An outbound request" };

function previewParts(api, preview) {
  if (!preview) return [h("p.remark", {}, "The dry run is under way…")];
  if (!preview.status) return [h("p.note", {}, preview.text)];
  const outputs = new Outputs(api);
  for (const output of preview.outputs) outputs.add(output);
  if (!preview.outputs.length) outputs.write("stdout", preview.text);
  outputs.paint();
  return [
    h(
      "div.row",
      {},
      h("h3", {}, "Dry run"),
      badge(preview.status),
      h("small", {}, "On a copy with no network. Code can tell, and act otherwise."),
    ),
    outputs.element,
    fileChanges(preview.files) || h("p.remark", {}, "It changed no files."),
  ];
}

function card({ api, refresh }, approval) {
  const { id, kind, session_id, requested_by: asker } = approval;
  const where = h("a", { href: sessionLink(session_id) }, session_id.slice(0, 8));
  api
    .get(path`v1/sessions/${session_id}`)
    .then((session) => fill(where, sessionTitle(session)), console.warn);
  const comment = h("input.grow", {
    placeholder: "Comment, optional",
    "aria-label": "Comment",
    maxlength: 1024,
  });
  const decide = (verdict) => async () => {
    await api.post(path`v1/approvals/${id}/${verdict}`, { comment: comment.value.trim() || null });
    element.closest("main")?.focus();
    refresh();
  };
  const preview = h("div.stack");
  const draw = onChange((shown) => kind === "request" || fill(preview, previewParts(api, shown)));
  const element = h(
    "li.card.stack",
    {},
    h(
      "div.row",
      {},
      h("h2", {}, `${TITLES[kind] ?? kind} in `, where),
      h("small.grow", {}, asker && `from ${asker.name ?? asker.role}`),
      h("small", {}, `Expires ${clock(approval.expires_at)}`),
    ),
    h("p.note.waiting", {}, `Held: ${unmasked(approval.reason)}`),
    codeBlock(approval.request ?? approval.code ?? "", kind === "execution" ? "python" : null, {
      mayFold: false,
    }),
    preview,
    h(
      "div.row",
      {},
      comment,
      action("Reject", decide("reject"), ".danger"),
      action("Approve", decide("approve"), ".primary"),
    ),
  );
  return { element, update: (latest) => draw(latest.preview) };
}

export function approvalsView(context) {
  const cards = h("ul.stack");
  const draw = keyedList(cards, (approval) => card(context, approval));
  const remark = h("p.empty");
  const tally = h("span.badge.waiting", { hidden: true });
  async function refresh() {
    const { items, next } = await context.api.get("v1/approvals");
    draw(items);
    fill(tally, `${items.length}${next ? "+" : ""}`).hidden = !items.length;
    fill(
      remark,
      next ? "More will show as these are decided." : !items.length && "Nothing waits for approval.",
    );
  }
  return {
    element: h("div.approvals", {}, h("div.stack", {}, h("h1", {}, "Pending approvals"), cards, remark)),
    link: h("a.tab", { href: "#/approvals" }, "Approvals", tally),
    refresh,
  };
}
