// gVisor's trace in the timeline: what code really did, and its memory and CPU meanwhile.

import { timeChart } from "../shared/charts.js";
import { h } from "../shared/dom.js";
import { remark } from "../shared/marks.js";
import { clock, count, megabytes, unmasked } from "../shared/words.js";

const KINDS = {
  process_started: { noun: "process", tone: "busy" },
  file_opened: { noun: "file", tone: "good" },
  connection_attempted: { noun: "connection", tone: "waiting" },
};
const CAVEATS = {
  forked: "a copy of its parent",
  truncated: "cut short",
  unconfirmed: "gVisor did not say whether it started",
  unreadable: "gVisor could not report its name",
  changed: "its name changed during the call",
};
const [OPEN_UP_TO, SHOWN, SHOWN_MARKS] = [6, 200, 300];
// Samples that are further apart than this have a pause of the sandbox between them.
const GAP_S = 3;

export const isTraced = ({ type }) => type in KINDS || type === "trace_dropped";
const counted = (number, noun) => count(number, noun).replace(/processs$/, "processes");
const secondsOf = ({ occurred_at }) => new Date(occurred_at) / 1000;

function describe({ type, path, argv, access, address, port }) {
  const place = address?.includes(":") ? `[${address}]:${port}` : address && `${address}:${port}`;
  // A program chooses its own first argument, so its path stands in for that.
  const what = place ?? [path, ...(argv?.slice(1) ?? [])].filter(Boolean).join(" ");
  const verb = { process_started: "run", connection_attempted: "connect" }[type] ?? access ?? "open";
  return [verb, unmasked(what).replaceAll("\n", "‹U+000A›")];
}

function eventLine(record) {
  const [verb, what] = describe(record);
  return h(
    "p.line",
    { title: `Process ${record.pid}, at ${clock(record.occurred_at)}` },
    h(`span.badge.${KINDS[record.type].tone}`, {}, verb),
    h("code", {}, what || `process ${record.pid}`),
    record.caveat && h("small", {}, CAVEATS[record.caveat]),
  );
}

/** The parts of a step that show its trace. */
export function traceParts(records) {
  const events = records.filter(({ type }) => type in KINDS);
  const dropped = records.flatMap(({ counts }) => Object.values(counts ?? {})).reduce((a, b) => a + b, 0);
  const tally = Array.from(
    Map.groupBy(events, ({ type }) => type),
    ([type, alike]) => counted(alike.length, KINDS[type].noun),
  );
  return [
    events.length > 0 &&
      h(
        "details.trace",
        { open: events.length <= OPEN_UP_TO },
        h("summary", {}, `Trace: ${tally.join(", ")}`),
        events.slice(0, SHOWN).map(eventLine),
        events.length > SHOWN && remark(`The export has ${count(events.length - SHOWN, "more event")}.`),
      ),
    dropped > 0 && h("p.note.waiting", {}, `${count(dropped, "more event")} of the trace were only counted.`),
  ];
}

function runsOf(samples, column) {
  const runs = [];
  for (const sample of samples.filter((sample) => sample[column] !== null)) {
    if (!(sample[0] - runs.at(-1)?.at(-1)[0] <= GAP_S)) runs.push([]);
    runs.at(-1).push([sample[0], sample[column]]);
  }
  return runs;
}

/** Charts of memory and CPU over time, with a mark for each event. There are none without a trace. */
export function resourceCharts(records) {
  const samples = records.flatMap(({ samples }) => samples ?? []);
  if (!samples.length) return [];
  const events = records.filter(({ type }) => type in KINDS);
  const times = [...samples.map(([time]) => time), ...events.map(secondsOf)].sort((a, b) => a - b);
  const span = { from: times[0], to: times.at(-1) };
  const ends = [span.from, span.to].map((time) => clock(time * 1000));
  const every = Math.ceil(events.length / SHOWN_MARKS);
  const marks = events
    .filter((_, at) => at % every === 0)
    .map((event) => ({
      time: secondsOf(event),
      tone: KINDS[event.type].tone,
      text: describe(event).join(" "),
    }));
  const peak = (column) => samples.reduce((most, sample) => Math.max(most, sample[column] ?? 0), 0);
  const cpus = (number) => `${Number(number.toFixed(2))} CPUs`;
  return [
    timeChart({
      title: "Memory",
      summary: `peak ${megabytes(peak(1))}`,
      runs: runsOf(samples, 1),
      format: megabytes,
      ends: [],
      marks,
      ...span,
    }),
    timeChart({
      title: "CPU",
      summary: `peak ${cpus(peak(2))}`,
      runs: runsOf(samples, 2),
      format: cpus,
      ends,
      marks,
      ...span,
    }),
  ];
}
