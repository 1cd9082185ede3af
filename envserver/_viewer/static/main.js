// Draws what the URL names, follows a growing run, and handles the keys.

import { showCurves } from "./curves.js";
import { $, empty, fill, h } from "./dom.js";
import { hasVersions, linkToUnfiltered, showFilters, showHistogram, showRun } from "./overview.js";
import { rolloutPane, TABS } from "./rollout.js";
import { FILTERS, get, link, linkToRollout, linkToTable, pick, route, SCOPE } from "./route.js";
import { showTable } from "./table.js";
import { showComparison, showTasks } from "./tasks.js";

const POLL_MS = 1500;
// Each view's title, whether a run has it, and how to draw the answer of the API route of its name.
const VIEWS = {
  curves: ["Training", hasVersions, showCurves],
  table: ["Rollouts", () => true, showTable],
  tasks: ["Tasks", () => true, showTasks],
  comparison: ["Compare", (run) => run.folders.length > 1, showComparison],
};

let run = null;
let table = null;
let answer = null; // for the view that is shown
let drawn = null; // the route that is on the page
let paneFailed = false;
let searchGoesOn = null;

let queue = Promise.resolve();
/** Runs jobs one after another, so that a slow answer never overwrites a later one. */
const enqueue = (job) => (queue = queue.then(job).catch(reportError));

const viewOf = (place) => (Object.hasOwn(VIEWS, place.view) ? place.view : "table");
const tableQuery = (place) =>
  pick(place, [...SCOPE, ...FILTERS, "view", "sort", "order", "page", "kind", "solved", "change"]);

async function drawTable(reload) {
  const [view, query] = [viewOf(route()), tableQuery(route())];
  const tab = ([name, [title, offered]]) =>
    offered(run) &&
    h(`a.${name === view ? "on" : ""}`, { href: linkToRollout(null, { view: name, page: null, tab: null }) }, title);
  fill($("#views"), Object.entries(VIEWS).map(tab));
  $("#filters").hidden = view === "tasks" || view === "comparison";
  try {
    if (reload || !table) {
      table = await get("table", query);
      answer = view === "table" ? table : await get(view, query);
    }
    showHistogram(table.histogram);
    VIEWS[view][2](answer, run);
    clearTimeout(searchGoesOn);
    if (answer.unsearched) searchGoesOn = setTimeout(() => enqueue(() => drawTable(true)), 50);
  } catch (error) {
    table = null;
    fill($("#table"), empty("This cannot be shown", error.message, " ", h("a", { href: "#" }, "Start again")));
  }
}

async function drawPane(keepScroll) {
  const place = route();
  const pane = $("#rollout");
  const scroller = () => pane.querySelector(".stream") ?? pane.querySelector(".body");
  const scrolled = scroller()?.scrollTop;
  paneFailed = false;
  try {
    fill(pane, place.id && (await rolloutPane(place)));
  } catch (error) {
    paneFailed = true;
    fill(
      pane,
      empty("This rollout cannot be shown", error.message, " ", h("a", { href: linkToTable() }, "Back to the table")),
    );
  }
  pane.hidden = !place.id;
  $("main").className = !place.id ? "" : place.tab === "group" ? "alone" : "split";
  if (keepScroll) scroller()?.scrollTo(0, scrolled);
  const wanted = pane.querySelector(".token.target") ?? pane.querySelector(".token.sampled, .member.open .summary");
  wanted?.scrollIntoView({ block: "nearest" });
  if (!document.activeElement.closest("form")) scroller()?.focus({ preventScroll: true }); // for the arrow keys
}

/** Draws the URL's view, and fetches only what differs from the one before. */
async function draw() {
  const [before, place] = [drawn, route()];
  const same = (part) => before && JSON.stringify(part(before)) === JSON.stringify(part(place));
  if (!run || same((all) => all)) return;
  drawn = place;
  if (before && !same((all) => pick(all, SCOPE))) run = await get("run");
  showRun(run);
  showFilters(before ?? {});
  await Promise.all([
    drawTable(!same(tableQuery)),
    drawPane(same((all) => [all.id, all.tab, all.agent, all.thread, all.branch, all.members])),
  ]);
  if (!same(tableQuery)) $("#table .rows")?.scrollTo(0, 0);
  $("tr.open")?.scrollIntoView({ block: "nearest" });
}

async function poll() {
  try {
    const latest = await get("run");
    const changed = JSON.stringify(latest) !== JSON.stringify(run);
    run = latest;
    if (!drawn && !location.hash) history.replaceState(null, "", link({ view: firstView() }));
    if (!drawn) await draw();
    else if (changed) {
      showRun(run);
      await Promise.all([drawTable(true), paneFailed && drawPane(false)]);
    }
  } catch (error) {
    fill($("#notices"), h("p.bad", error.message));
    run &&= { ...run, lost: true }; // so that the next answer differs, and is drawn
  }
  setTimeout(() => enqueue(poll), POLL_MS);
}

function firstView() {
  if (run.folders.length > 1) return "comparison";
  return run.kind !== "eval" && hasVersions(run) ? "curves" : null;
}

/** Opens the next or previous rollout, turning the page if need be. */
async function step(by) {
  await draw();
  if (!table?.rows.length || answer !== table) return;
  const at = table.rows.findIndex((row) => row.id === route().id);
  const [row, page] = [table.rows[at < 0 ? 0 : at + by], table.page + by];
  if (row) location.hash = linkToRollout(row.id);
  else if (page >= 0 && page < table.pages) {
    const { rows } = await get("table", { ...tableQuery(route()), page });
    location.hash = linkToRollout(rows.at(by > 0 ? 0 : -1).id, { page });
  }
}

function switchTheme() {
  const dark =
    (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.style.colorScheme = localStorage.theme = dark ? "light" : "dark";
}

const turnPage = (rel) => ($("#rollout .pager") ?? $("#table")).querySelector(`a[rel=${rel}]`)?.click();
const openTab = (tab) => route().id && (location.hash = link({ tab }));

const KEYS = {
  j: () => enqueue(() => step(1)),
  k: () => enqueue(() => step(-1)),
  "[": () => turnPage("prev"),
  "]": () => turnPage("next"),
  "/": () => $("#filters input").focus(),
  "?": () => $("#keys").togglePopover(),
  t: switchTheme,
  Escape: () => (location.hash = linkToTable()),
  ...Object.fromEntries(Object.keys(TABS).map((tab, number) => [number + 1, () => enqueue(() => openTab(tab))])),
};

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select")) return event.key === "Escape" && event.target.blur();
  if (event.ctrlKey !== event.altKey || event.metaKey) return; // both at once are AltGr, which types [ and ]
  if (!KEYS[event.key] || (event.key === "Escape" && $(":popover-open"))) return;
  event.preventDefault();
  KEYS[event.key]();
});
addEventListener("hashchange", () => enqueue(draw));
$("#run").onchange = ({ target: { name, type, value } }) =>
  (location.hash = link({ [name]: type === "number" && value ? +value : value, page: null })); // .5 is not JSON
$("#run").onsubmit = (event) => event.preventDefault();
$("#clear").onclick = () => (location.hash = linkToUnfiltered());
$("#theme").onclick = switchTheme;
document.documentElement.style.colorScheme = localStorage.theme ?? "";
enqueue(poll);
