// One step of a timeline: an audit record, or all the records of one cell or command.

import { codeBlock } from "../shared/code.js";
import { h } from "../shared/dom.js";
import { badge, fileChanges, remark } from "../shared/marks.js";
import { bytes, clock, count, megabytes, person, spoken, tone, unmasked, usage } from "../shared/words.js";
import { isTraced, traceParts } from "./timeline-trace.js";

const FOLDED_LINES = 12;
const SHOWN_STATEMENTS = 50;
const STATEMENT_CHARS = 500;
const SHOWN_CALLS = 50;
const CALL_CHARS = 500;
const KINDS = { execution: "cell", command: "command" };

const line = (...parts) => h("p.line", {}, parts.filter(Boolean));
const words = (...parts) => h("span", {}, unmasked(parts.filter(Boolean).join(" · ")));
const ofType = (records, type) => records.find((record) => record.type === type);

function request({
  type,
  method,
  url,
  rule,
  status,
  reason,
  bytes_sent,
  bytes_received,
  secrets,
  misused_secrets,
}) {
  const outcome = {
    egress_request: [rule ? "open" : "sent", "busy"],
    egress_response: rule && !reason ? ["closed", "good"] : null,
    egress_refused: ["refused", "bad"],
  }[type];
  const [label, mood] = outcome ?? [
    status ?? "broke off",
    status && status < 400 && !reason ? "good" : "waiting",
  ];
  const sizes = type === "egress_response" && `${bytes(bytes_sent)} out, ${bytes(bytes_received)} in`;
  const misuse =
    misused_secrets && `it held the placeholder of ${misused_secrets.join(", ")}, which is not for this host`;
  const details = [sizes, secrets?.length && `with ${secrets.join(", ")}`, misuse, reason]
    .filter(Boolean)
    .join(" · ");
  return line(
    h(`span.badge.${mood}`, {}, String(label)),
    words(rule, url ? `${method} ${url}` : method),
    details && h("small", {}, details),
  );
}

/** A line for each request, in the order in which they were made, whichever was answered first. */
function requests(records) {
  const outbound = records.filter(({ type }) => type.startsWith("egress_"));
  const byRequest = Map.groupBy(outbound, ({ request_id, seq }) => request_id ?? seq);
  return Array.from(byRequest.values(), (parts) => request({ secrets: parts[0].secrets, ...parts.at(-1) }));
}

function statement(record) {
  const { rule, kind, statement: text, statement_sha256: digest, name, count: times, truncated } = record;
  const shown = text?.slice(0, STATEMENT_CHARS) ?? name ?? (digest && `SHA-256 ${digest}`);
  const isCut = truncated || text?.length > STATEMENT_CHARS;
  return line(
    h("span.badge.quiet", {}, spoken(kind)),
    words(rule, isCut ? `${shown}…` : shown),
    times > 1 && h("small", {}, count(times, "time")),
  );
}

function statements(records) {
  const sent = records.filter(({ type }) => type === "sql_statement");
  const hidden = sent.length - SHOWN_STATEMENTS;
  return [
    ...sent.slice(0, SHOWN_STATEMENTS).map(statement),
    hidden > 0 && remark(`The export has ${count(hidden, "more statement")}.`),
  ];
}

function functionCall({ name, verdict, arguments: given = "…", reason }, answer) {
  const answered = answer?.is_error ? ["failed", "bad"] : ["answered", "good"];
  const [label, mood] = verdict === "deny" ? ["refused", "bad"] : answer ? answered : ["called", "waiting"];
  const shown = given.length > CALL_CHARS ? `${given.slice(0, CALL_CHARS)}…` : given;
  const details = reason ?? (answer && bytes(answer.bytes));
  return line(
    h(`span.badge.${mood}`, {}, label),
    words(`${name ?? "?"}(${shown})`),
    details && h("small", {}, details),
  );
}

function functionCalls(records) {
  const calls = records.filter(({ type }) => type === "function_called");
  const answers = records.filter(({ type }) => type === "function_answered");
  const answerTo = new Map(answers.map((answer) => [answer.call_id, answer]));
  const hidden = calls.length - SHOWN_CALLS;
  return [
    ...calls.slice(0, SHOWN_CALLS).map((call) => functionCall(call, answerTo.get(call.call_id))),
    hidden > 0 && remark(`The export has ${count(hidden, "more function call")}.`),
  ];
}

function approval({ status, request, reason, actor, comment, time }) {
  const isPending = status === "pending";
  const facts = isPending ? [request, reason] : [request, actor && `by ${person(actor)}`, comment];
  return line(
    h(`span.badge.${tone(status)}`, {}, isPending ? "held" : status),
    words(...facts),
    h("small", {}, clock(time)),
  );
}

function use({ usage: used }, limits) {
  if (!(used.wall_ms > 0)) return null;
  if (!limits) return h("div.meter", {}, usage(used));
  const bar = h("i", { "data-tone": "busy" });
  bar.style.width = `${Math.min(used.peak_memory_mb / limits.memory_mb, 1) * 100}%`;
  const title = `Peak memory, against ${megabytes(limits.memory_mb)}`;
  return h("div.meter", { title }, usage(used), h("span.track", {}, bar));
}

function changes({ files, files_changed, files_complete, rolled_back }, isDryRun) {
  if (rolled_back)
    return [remark("Its changes to variables and files were undone. Requests that it made were not.")];
  const number =
    files_changed > 0 && line(`${count(files_changed, "file")} ${isDryRun ? "would change" : "changed"}`);
  return [
    isDryRun && remark("It ran on a copy. The session's variables and files did not change."),
    files ? fileChanges(files, { isDryRun }) : number,
    files_complete === false && remark("More files may have changed than are listed."),
  ];
}

/** When a job started, or else when it was refused or cancelled. Release 0.1.0 recorded only its length. */
const startOf = ({ started_at, time, usage }) => new Date(started_at ?? new Date(time) - usage.wall_ms);

function job(records, limits) {
  const [asked, end] = [ofType(records, "execution_requested") ?? {}, ofType(records, "execution_finished")];
  const code = asked.code ?? `SHA-256 ${asked.code_sha256}`;
  return {
    title: KINDS[asked.kind] ?? "cell",
    tone: end ? tone(end.status) : "busy",
    badges: [
      end ? badge(end.status, end.cause) : badge("not_ended"),
      asked.dry_run && badge("dry_run"),
      end?.rolled_back && badge("rolled_back"),
    ],
    time: end ? startOf(end) : records[0].time,
    parts: [
      codeBlock(code, asked.language, { foldedLines: FOLDED_LINES }),
      asked.verdict === "deny" && line(badge("rejected"), words(asked.reason ?? "by the project's policy")),
      ...records.filter(({ type }) => type.startsWith("approval_")).map(approval),
      ...requests(records),
      ...statements(records),
      ...functionCalls(records),
      ...traceParts(records),
      ...(end ? [use(end, limits), ...changes(end, asked.dry_run)] : []),
    ],
  };
}

function other(records) {
  const [{ type, time, path, to, size, by_link, unconfirmed, reason, port }] = records;
  const [{ entries, archive, incomplete, limits, code, exit_code, users, with_project }] = records;
  if (type.startsWith("egress_") || type === "sql_statement") {
    const parts = [...requests(records), ...statements(records)];
    return { title: "request from the background", time, parts };
  }
  if (isTraced({ type })) return { title: "in the background", time, parts: traceParts(records) };
  if (type.startsWith("approval_")) return { title: "approval", time, parts: records.map(approval) };
  const facts = [
    path && to ? `${path} → ${to}` : path,
    size >= 0 && bytes(size),
    entries >= 0 && count(entries, "item"),
    archive && "as a zip",
    incomplete && "it stopped midway",
    type === "session_updated" && `${limits.memory_mb} MB of memory, ${limits.disk_mb} MB of disk`,
    users && `with ${with_project ? "the project" : users.map(({ name }) => name).join(", ") || "no one"}`,
    by_link && "through a link",
    unconfirmed && "it broke off, and may not have happened",
    reason && spoken(reason),
    port,
    code,
    Number.isInteger(exit_code) && `exit code ${exit_code}`,
  ];
  return { title: spoken(type), time, parts: [facts.some(Boolean) && line(words(...facts))] };
}

/** The step's element, and its `place` in time. A job that has not ended comes last. */
export function timelineStep(records, limits) {
  const [{ execution_id, actor }] = records;
  const {
    title,
    time,
    parts,
    badges = [],
    tone = "quiet",
  } = execution_id ? job(records, limits) : other(records);
  const element = h(
    "li",
    { "data-tone": tone },
    h("div.row", {}, h("strong", {}, title), badges, h("time", {}, clock(time))),
    actor && h("small.who", {}, `by ${person(actor)}`),
    parts,
  );
  const isUnfinished = execution_id && !ofType(records, "execution_finished");
  return { element, place: isUnfinished ? Number.MAX_SAFE_INTEGER : Number(new Date(time)) };
}
