// A session's audit records, in the order in which things ran.

import { path } from "../shared/api.js";
import { button, fill, h, reconcile, saveBlob } from "../shared/dom.js";
import { action } from "./alerts.js";
import { timelineStep } from "./timeline-step.js";

const PAGE = 1000;

const stepKey = ({ execution_id, request_id, approval_id, seq }) =>
  execution_id ?? request_id ?? approval_id ?? seq;

export function timelinePanel({ api, identity, projects }, view) {
  const query = path`?session_id=${view.id}`;
  const list = h("ol.timeline");
  const heading = h("small.grow");
  const records = new Map();
  const steps = new Map();
  let cursor = 0;
  let isPaused = false;
  let first;

  function take(page) {
    first ??= page[0];
    for (const [key, added] of Map.groupBy(page, stepKey)) {
      records.set(key, [...(records.get(key) ?? []), ...added]);
      steps.set(key, timelineStep(records.get(key), view.session?.limits ?? first.limits));
    }
    const inOrder = [...steps.values()].sort((a, b) => a.place - b.place);
    reconcile(
      list,
      inOrder.map((step) => step.element),
    );
    const project = first && identity.project_name && `Project ${projects.nameOf(first.project_id)}. `;
    fill(heading, project, "In the order run");
  }

  async function refresh() {
    if (isPaused) return;
    const { items, next } = await api.get(`v1/audit${query}&limit=${PAGE}&after=${cursor}`);
    // In a cluster, each node counts its own `seq`.
    const page = items.map((record) => ({ ...record, seq: record.position ?? record.seq }));
    take(page);
    cursor = page.at(-1)?.seq ?? cursor;
    isPaused = next !== null;
    later.hidden = !isPaused;
  }

  const showLater = () => {
    isPaused = false;
    view.refreshPanel();
  };
  const later = button("Show later", showLater, ".link", { hidden: true });
  const save = async () =>
    saveBlob(await (await api.request("GET", `v1/audit/export${query}`)).blob(), "audit.jsonl");
  const tools = h("div.row", {}, heading, action("Export", save, ".link"));
  return { element: h("div.stack", {}, tools, list, later), refresh };
}
