// A session's audit records, in the order in which things ran.

import { path } from "../shared/api.js";
import { button, fill, h, reconcile, saveBlob } from "../shared/dom.js";
import { action } from "./alerts.js";
import { timelineStep } from "./timeline-step.js";
import { isTraced, resourceCharts } from "./timeline-trace.js";

const PAGE = 1000;
const MINUTE = "YYYY-MM-DDTHH:MM".length;

/** What the trace has from outside any job makes one step for each minute. */
function stepKey(record) {
  const { execution_id, request_id, approval_id, time, seq } = record;
  return execution_id ?? request_id ?? approval_id ?? (isTraced(record) ? time.slice(0, MINUTE) : seq);
}

export function timelinePanel({ api, identity, projects }, view) {
  const query = path`?session_id=${view.id}`;
  const list = h("ol.timeline");
  const heading = h("small.grow");
  const charts = h("div.stack.resources");
  const charted = [];
  const records = new Map();
  const steps = new Map();
  let cursor = 0;
  let isPaused = false;
  let first;

  function take(page) {
    first ??= page[0];
    const listed = page.filter(({ type }) => type !== "resources_sampled");
    for (const [key, added] of Map.groupBy(listed, stepKey)) {
      records.set(key, [...(records.get(key) ?? []), ...added]);
      const wasOpen = steps.get(key)?.element.querySelector(".trace")?.open;
      steps.set(key, timelineStep(records.get(key), view.session?.limits ?? first.limits));
      if (wasOpen) steps.get(key).element.querySelector(".trace").open = true;
    }
    const forCharts = page.filter((record) => isTraced(record) || record.samples);
    if (forCharts.length) {
      charted.push(...forCharts);
      fill(charts, resourceCharts(charted));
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
  return { element: h("div.stack", {}, tools, charts, list, later), refresh };
}
