// A session's audit records, with all that one execution did gathered under it.

import { path } from "../shared/api.js";
import { button, h, saveBlob } from "../shared/dom.js";
import { badge, fileChanges } from "../shared/marks.js";
import { bytes, clock, megabytes, spoken, tone, unmasked, usage } from "../shared/words.js";
import { action } from "./dialogs.js";

const PAGE = 500;
const CODE_CHARS = 240;

const who = (actor) => actor?.name ?? actor?.role;
const line = (...parts) => h("p.line", {}, parts.filter(Boolean));
const words = (...parts) => h("span", {}, unmasked(parts.filter(Boolean).join(" · ")));

function request({ type, method, url, status, reason, bytes_sent, bytes_received, secrets }) {
  const outcome = { egress_request: ["sent", "busy"], egress_refused: ["refused", "bad"] }[type];
  const [label, mood] = outcome ?? [
    status ?? "broke off",
    status && status < 400 && !reason ? "good" : "waiting",
  ];
  const sizes = type === "egress_response" && `${bytes(bytes_sent)} out, ${bytes(bytes_received)} in`;
  const details = [sizes, secrets?.length && `with ${secrets.join(", ")}`, reason]
    .filter(Boolean)
    .join(" · ");
  return line(
    h(`span.badge.${mood}`, {}, String(label)),
    words(`${method} ${url}`),
    details && h("small", {}, details),
  );
}

function ending(record, limits) {
  const bar = h("i", { "data-tone": "busy" });
  bar.style.width = `${Math.min(record.usage.peak_memory_mb / limits.memory_mb, 1) * 100}%`;
  const title = `Peak memory, against ${megabytes(limits.memory_mb)}`;
  const use =
    record.usage.wall_ms > 0 && h("div.meter", { title }, usage(record.usage), h("span.track", {}, bar));
  return [
    use,
    record.files
      ? fileChanges(record.files)
      : record.files_changed > 0 && line(`Files changed: ${record.files_changed}`),
  ];
}

function code(record) {
  const text = record.code?.trim().slice(0, CODE_CHARS).split("\n", 3).join("\n");
  const shown =
    text === undefined ? `SHA-256 ${record.code_sha256}` : text + (text === record.code.trim() ? "" : " …");
  return h("pre", { title: unmasked(shown) }, unmasked(shown));
}

export function timelinePanel({ api }, view) {
  const query = path`?session_id=${view.session.id}`;
  const list = h("ol.timeline");
  const steps = new Map();
  const requests = new Map();
  let cursor = 0;
  let isPaused = false;

  function step(record) {
    const key = record.execution_id ?? record.seq;
    if (!steps.has(key)) {
      const title = h("strong", {}, record.kind ?? spoken(record.type));
      const head = h(
        "div.row",
        {},
        title,
        h("small.grow.who", {}, who(record.actor)),
        h("time", {}, clock(record.time)),
      );
      steps.set(key, { title, item: list.appendChild(h("li", { "data-tone": "quiet" }, head)) });
    }
    return steps.get(key);
  }

  function take(record) {
    const { title, item } = step(record);
    const add = (...parts) => item.append(...parts.filter(Boolean));
    if (record.type === "execution_requested") add(code(record));
    else if (record.type === "execution_finished") {
      item.dataset.tone = tone(record.status);
      title.after(badge(record.status, record.cause));
      add(...ending(record, view.session.limits));
    } else if (record.type.startsWith("egress_")) {
      const earlier = requests.get(record.request_id);
      const shown = request({ secrets: earlier?.secrets, ...record });
      // Requests stay in the order in which they were made, whichever is answered first.
      if (earlier?.shown.parentElement === item) earlier.shown.after(shown);
      else add(shown);
      earlier?.shown.remove();
      requests.set(record.request_id, { shown, secrets: record.secrets });
    } else if (record.type.startsWith("approval_")) {
      const why =
        record.status === "pending" ? [record.request, record.reason] : [who(record.actor), record.comment];
      add(line(badge(record.status), words(...why)));
    } else if (record.reason ?? record.port) add(line(words(spoken(String(record.reason ?? record.port)))));
  }

  async function refresh() {
    if (isPaused) return;
    const { items, next } = await api.get(`v1/audit${query}&limit=${PAGE}&after=${cursor}`);
    items.forEach(take);
    cursor = items.at(-1)?.seq ?? cursor;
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
  const tools = h("div.row", {}, h("small.grow", {}, "From the audit log"), action("Export", save, ".link"));
  return { element: h("div.stack", {}, tools, list, later), refresh };
}
