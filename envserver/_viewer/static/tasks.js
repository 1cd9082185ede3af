// The two tables of tasks: one run's, and two runs' side by side.

import { $, advantage, count, decimal, empty, fill, h, pager, percent, plural, taskName } from "./dom.js";
import { hasVersions } from "./overview.js";
import { link, linkToTask, route } from "./route.js";

const KINDS = { all: "All", always: "Always solved", never: "Never solved", jumped: "Reward jumped" };

// Heading, classes, cell.
const TASK = [
  ["Taskset", "taskset", (row) => row.taskset],
  ["Task", "number.task", (row) => h("a", { href: linkToTask(row) }, taskName(row.task))],
];
const PROMPT = ["Prompt", "text.faint.prompt", (row) => row.prompt];

const chip = (on, changes, ...label) =>
  h(`a.chip.${on ? "on" : ""}`, { href: link({ ...changes, page: null }) }, label);

function show(lead, columns, { rows, page, pages }, label) {
  const line = (row) =>
    h(
      "tr",
      { onclick: (event) => event.target.closest("a") || (location.hash = linkToTask(row)) },
      columns.map(([, classes, cell]) => h(`td.${classes}`, cell(row))),
    );
  const head = h("tr", columns.map(([name, classes]) => h(`th.${classes}`, name)));
  const scrolled = $("#table .rows")?.scrollTop ?? 0;
  const table = h("table", h("thead", head), h("tbody", rows.map(line)));
  const body = h("div.rows", rows.length ? table : empty("No tasks"));
  const where = pages > 1 ? `, page ${count(page + 1)} of ${count(pages)}` : "";
  fill($("#table"), h("div.lead", lead), body, pager(label + where, page, pages, (page) => link({ page })));
  body.scrollTop = scrolled;
}

export function showTasks(tasks, run) {
  const typed = $("#table input:focus");
  if (typed && +typed.value !== tasks.solved_from) return; // drawing would wipe a half-typed number
  const kind = route().kind ?? "all";
  const offered = Object.keys(KINDS).filter((name) => name !== "jumped" || hasVersions(run));
  const choice = (name) => chip(name === kind, { kind: name }, KINDS[name], " ", h("small", count(tasks.counts[name])));
  const lead = [
    h("nav.chips", offered.map(choice)),
    h("label", "Solved from", h("input", { name: "solved", type: "number", step: "any", value: tasks.solved_from })),
  ];
  const jump = ({ jump }) =>
    jump && [`${decimal(jump.before)} → ${decimal(jump.after)} `, h("span.faint", `at version ${jump.version}`)];
  const columns = [
    ...TASK,
    ["Scored", "number", (row) => count(row.scored)],
    ["Reward", "number.reward", (row) => decimal(row.reward)],
    ["Solved", "number", (row) => percent(row.solved)],
    ...(hasVersions(run) ? [["Jump", "jump", jump]] : []),
    PROMPT,
  ];
  show(lead, columns, tasks, plural(tasks.counts[kind], "task"));
}

export function showComparison(comparison, run) {
  const [ours, theirs] = run.folders;
  const other = route().other ? null : 1;
  const change = route().change ?? "worse";
  const lead = [
    h("p", h("b", ours), " against ", h("a", { href: link({ other, page: null }), title: "Show that run" }, theirs)),
    comparison.tasksets.map(difference),
    h(
      "nav.chips",
      chip(change === "worse", { change: null }, "Worst first"),
      chip(change === "better", { change: "better" }, "Best first"),
    ),
  ];
  const mean = (href, value, rollouts) => [h("a", { href }, decimal(value)), " ", h("small", `of ${count(rollouts)}`)];
  const columns = [
    ...TASK,
    ["This run", "number", (row) => mean(linkToTask(row), row.ours, row.our_rollouts)],
    ["The other", "number", (row) => mean(linkToTask(row, { other }), row.theirs, row.their_rollouts)],
    ["Difference", "number.difference", (row) => advantage(row.ours - row.theirs)],
    PROMPT,
  ];
  const paired = comparison.tasksets.reduce((sum, taskset) => sum + taskset.paired, 0);
  show(lead, columns, comparison, `${plural(paired, "task")} in both runs`);
}

function difference({ taskset, paired, unpaired, ours, theirs, difference, error, better, worse, tasks_differ }) {
  if (!paired) return h("p.paired", h("b", taskset), " ", h("span.faint", "No task was scored in both runs."));
  const counts = `${count(better)} better, ${count(worse)} worse and ${count(paired - better - worse)} the same`;
  return h(
    "p.paired",
    h("b", taskset),
    ` ${decimal(ours)} against ${decimal(theirs)}: `,
    h("strong", advantage(difference), error !== null && ` ± ${decimal(error)}`),
    h("span.faint", ` (paired standard error) · ${counts}`, unpaired > 0 && ` · ${count(unpaired)} in one run only`),
    tasks_differ && [" ", h("span.tag.warn", "the runs had different tasks under these ids")],
  );
}
