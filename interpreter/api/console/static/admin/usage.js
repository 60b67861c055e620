// What projects and users have used: a chart of each measure over time, and a table of the totals.

import { action } from "../app/alerts.js";
import { projectLabel } from "../app/projects.js";
import { barChart, COLOURS, legend } from "../shared/charts.js";
import { fill, h, onChange, saveBlob } from "../shared/dom.js";
import { bytes, duration, unmasked } from "../shared/words.js";
import { table } from "./parts.js";

const HOUR_MS = 3600_000;
const STALE_MS = 30_000;
const SHOWN_ROWS = 500;
// The words for each, its interval, and how many of those it has.
const PERIODS = [
  ["The last 30 days", "day", 30],
  ["The last 24 hours", "hour", 24],
  ["The last 7 days", "day", 7],
  ["The last 90 days", "day", 90],
];
const whole = (number) => number.toLocaleString("en");
const gigabyteHours = (mbSeconds) =>
  `${Number((mbSeconds / 1024 / 3600).toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 4 })} GB h`;
const MEASURES = {
  executions: ["Executions", whole],
  cpu_seconds: ["CPU time", (seconds) => duration(seconds * 1000)],
  memory_mb_seconds: ["Memory", gigabyteHours],
  saved_bytes: ["Saved", bytes],
  egress_bytes: ["Egress", bytes],
};

/** When each interval begins. Days begin at midnight where the browser is. */
function startsOf([, interval, number]) {
  const last = new Date();
  if (interval === "day") last.setHours(0);
  last.setMinutes(0, 0, 0);
  const step = interval === "day" ? 24 * HOUR_MS : HOUR_MS;
  return Array.from({ length: number }, (_, at) => Number(last) - (number - 1 - at) * step);
}

/** Each project's or user's values by interval, and their totals. Those who ran the most come first. */
function grouped(items, starts) {
  const groups = Map.groupBy(items, ({ project_id, user_id }) => `${project_id} ${user_id}`);
  const rows = Array.from(groups.values(), (own) => {
    const { project_id, project_name, org, user } = own[0];
    const byStart = new Map(own.map((item) => [Number(new Date(item.start)), item]));
    const row = {
      project: project_name ? projectLabel(project_id, org, project_name) : "A deleted project",
      user,
      values: {},
    };
    for (const key of Object.keys(MEASURES)) {
      const values = (row.values[key] = starts.map((start) => byStart.get(start)?.[key] ?? 0));
      row[key] = totalOf(key, values);
    }
    return row;
  });
  return rows.sort((a, b) => b.cpu_seconds - a.cpu_seconds || b.executions - a.executions);
}

/** What is saved does not add up over time. */
const totalOf = (key, values) => (key === "saved_bytes" ? values.at(-1) : values.reduce((a, b) => a + b, 0));
const sumOf = (rows, key, starts) =>
  starts.map((_, at) => rows.reduce((sum, row) => sum + row.values[key][at], 0));

function charts(rows, starts, interval, nameOf) {
  const named = rows.length > COLOURS.length ? rows.slice(0, COLOURS.length - 1) : rows;
  const groups = named.map((row) => [nameOf(row), [row]]);
  if (named !== rows) groups.push([`${rows.length - named.length} others`, rows.slice(named.length)]);
  const style =
    interval === "day" ? { month: "short", day: "numeric" } : { weekday: "short", hour: "numeric" };
  // A day that begins before a change of the clocks is still named for its middle.
  const labels = starts.map((start) =>
    new Date(start + (interval === "day") * 12 * HOUR_MS).toLocaleString([], style),
  );
  const each = Object.entries(MEASURES).map(([key, [title, format]]) => {
    const series = groups.map(([name, members]) => ({ name, values: sumOf(members, key, starts) }));
    return barChart({
      title,
      summary: format(totalOf(key, sumOf(rows, key, starts))),
      labels,
      series,
      format,
    });
  });
  const cards = each.map((chart) => h("div.card", {}, chart));
  return [legend(groups.map(([name]) => name)), h("div.charts", {}, cards)];
}

export function usagePage({ api, may, refreshPage }) {
  let loadedAt = -Infinity;
  const onchange = () => {
    loadedAt = -Infinity;
    refreshPage();
  };
  const select = (label, options, attributes) =>
    h(
      "select",
      { "aria-label": label, onchange, ...attributes },
      options.map(([value, words]) => h("option", { value }, words)),
    );
  const period = select(
    "Period",
    PERIODS.map(([words], at) => [at, words]),
  );
  const groupings = [
    ["project", "By project"],
    ["user", "By user"],
  ];
  const grouping = select("Grouping", may("operate") ? groupings : groupings.toReversed(), {
    hidden: !may("administer"),
  });
  const [notes, drawn, totals] = [h("div.stack"), h("div.stack"), h("div")];

  const query = (starts) =>
    new URLSearchParams({ since: new Date(starts[0]).toISOString(), group_by: grouping.value });
  const draw = onChange(([items, starts, interval, isByUser]) => {
    const rows = grouped(items, starts);
    const userOf = ({ user }) => user ?? "No user";
    const nameOf = (row) =>
      unmasked(!isByUser ? row.project : may("operate") ? `${userOf(row)} (${row.project})` : userOf(row));
    const measures = Object.entries(MEASURES).map(([key, [title, format]]) => [
      `${title}#`,
      (row) => format(row[key]),
    ]);
    const columns = {
      ...(isByUser && { User: userOf }),
      Project: (row) => row.project,
      ...Object.fromEntries(measures),
    };
    const list = table("Usage", columns, "Nothing was used in this period.");
    list.draw(rows.slice(0, SHOWN_ROWS));
    fill(drawn, rows.length > 0 && charts(rows, starts, interval, nameOf));
    fill(
      totals,
      list.element,
      rows.length > SHOWN_ROWS && h("p.empty", {}, `The CSV has all ${whole(rows.length)}.`),
    );
  });

  async function refresh() {
    if (performance.now() - loadedAt < STALE_MS) return;
    const [chosen, groupBy] = [PERIODS[period.value], grouping.value];
    const starts = startsOf(chosen);
    const report = await api.get(`v1/usage?${query(starts)}&interval=${chosen[1]}`);
    if (chosen !== PERIODS[period.value] || groupBy !== grouping.value) return;
    loadedAt = performance.now();
    fill(
      notes,
      report.notes.map((note) => h("p.note", {}, note)),
    );
    draw([report.items, starts, chosen[1], groupBy === "user"]);
  }

  const saveCsv = async () => {
    const reply = await api.request("GET", `v1/usage/export?${query(startsOf(PERIODS[period.value]))}`);
    saveBlob(await reply.blob(), "usage.csv");
  };
  const whose = may("operate") ? "every project has" : may("administer") ? "this project has" : "you have";
  return {
    about: `What ${whose} used, as the host measures it.`,
    tools: [period, grouping, action("Export CSV", saveCsv)],
    body: h("div.stack", {}, notes, drawn, totals),
    refresh,
  };
}
