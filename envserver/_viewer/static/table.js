import { $, advantage, count, decimal, duration, empty, fill, h, outcome, pager, plural, taskName } from "./dom.js";
import { hasVersions, linkToUnfiltered } from "./overview.js";
import { link, linkToRollout, route } from "./route.js";

// Heading, sort key, classes, cell. A "wide" column gives way to an open rollout.
const COLUMNS = [
  ["#", "line", "number.line", (row) => h("a", { href: linkToRollout(row.id) }, row.line)],
  ["Taskset", "taskset", "wide", (row) => row.taskset],
  ["Task", "task", "number.task", (row) => taskName(row.task)],
  ["Version", "version", "number.version", (row) => row.version],
  ["Reward", "reward", "reward", reward],
  ["vs group", "advantage", "number.advantage", (row) => advantage(row.advantage)],
  [null, "metric", "number.metric", (row) => decimal(row.metric)],
  ["Prompt", null, "text.wide.faint", (row) => row.prompt],
  ["Reply", null, "text", (row) => row.reply],
  ["Stop", "stop", "stop", (row) => outcome(row, null)],
  ["Error", "error", "error", (row) => row.error && h("span.tag.bad", row.error)],
  ["Turns", "turns", "number.wide", (row) => row.turns],
  ["Sampled", "tokens", "number.wide", (row) => count(row.tokens)],
  ["Time", "seconds", "number.wide", (row) => duration(row.seconds)],
];

function reward(row, { low, high }) {
  const level = (row.reward - low) / (high - low);
  return [row.reward !== null && h("i.meter", { "--level": level }), h("span.number", decimal(row.reward))];
}

export function showTable(table, run) {
  if (!run.figures.rollouts) {
    return fill(
      $("#table"),
      empty("No rollouts", run.finished ? "This run holds none." : "They appear here as they are written."),
    );
  }
  if (!table.matching && table.unsearched) return fill($("#table"), empty("Searching", searching(table)));
  if (!table.matching) {
    return fill($("#table"), empty("No rollout matches", h("a", { href: linkToUnfiltered() }, "Clear the filters")));
  }
  const needed = {
    taskset: Object.keys(run.contents.tasksets).length > 1 && !route().taskset,
    version: hasVersions(run),
    metric: Boolean(route().metric),
    error: Object.keys(run.figures.errors).length > 0,
  };
  const columns = COLUMNS.filter(([, key]) => needed[key] ?? true);
  const open = route().id;
  const line = (row) =>
    h(
      `tr.${row.id === open ? "open" : ""}`,
      { onclick: (event) => event.target.closest("a") || (location.hash = linkToRollout(row.id)) },
      columns.map(([, , classes, cell]) => h(`td.${classes}`, cell(row, table.histogram))),
    );
  const scrolled = $("#table .rows")?.scrollTop ?? 0;
  const rows = h("div.rows", h("table", h("thead", h("tr", columns.map(heading))), h("tbody", table.rows.map(line))));
  const label =
    plural(table.matching, "rollout") +
    (table.pages > 1 ? `, page ${count(table.page + 1)} of ${count(table.pages)}` : "") +
    (table.unsearched ? `. ${searching(table)}` : "");
  fill(
    $("#table"),
    rows,
    pager(label, table.page, table.pages, (page) => link({ page })),
  );
  rows.scrollTop = scrolled;
}

export const searching = ({ unsearched }) => `${plural(unsearched, "rollout")} still to search`;

function heading([name, key, classes]) {
  if (!key || key === "taskset") return h(`th.${classes}`, name);
  const { sort = "line", order = "asc" } = route();
  const descends = sort === key ? order === "asc" : !["line", "task", "version", "stop", "error"].includes(key);
  const ariaSort = sort === key ? `${order}ending` : null;
  return h(
    `th.${classes}`,
    { ariaSort },
    h("a", { href: link({ sort: key, order: descends ? "desc" : "asc", page: null }) }, name ?? route().metric),
  );
}
