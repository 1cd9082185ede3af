// Draws what the URL names, follows a growing run, and handles the keys.

import { $, empty, fill, h } from "./dom.js";
import { linkToUnfiltered, showFilters, showHistogram, showRun } from "./overview.js";
import { rolloutPane, TABS } from "./rollout.js";
import { FILTERS, get, link, linkToRollout, linkToTable, route } from "./route.js";
import { showTable } from "./table.js";

const POLL_MS = 1500;

let run = null;
let table = null;
let drawn = null; // the route that is on the page
let paneFailed = false;

let queue = Promise.resolve();
/** Runs jobs one after another, so that a slow answer never overwrites a later one. */
const enqueue = (job) => (queue = queue.then(job).catch(reportError));

const tableQuery = (place) =>
  Object.fromEntries([...FILTERS, "sort", "order", "page"].map((name) => [name, place[name]]));

async function drawTable(reload) {
  try {
    if (reload || !table) table = await get("table", tableQuery(route()));
    showHistogram(table.histogram);
    showTable(table, run);
  } catch (error) {
    table = null;
    fill($("#table"), empty("The table cannot be shown", error.message, " ", h("a", { href: "#" }, "Start again")));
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
  if (!$("#filters").contains(document.activeElement)) scroller()?.focus({ preventScroll: true }); // for the arrow keys
}

/** Draws the URL's view, and fetches only what differs from the one before. */
async function draw() {
  const [before, place] = [drawn, route()];
  const same = (part) => before && JSON.stringify(part(before)) === JSON.stringify(part(place));
  if (!run || same((all) => all)) return;
  drawn = place;
  showRun(run);
  showFilters(before ?? {});
  await Promise.all([
    drawTable(!same(tableQuery)),
    drawPane(same((all) => [all.id, all.tab, all.thread, all.branch, all.members])),
  ]);
  if (!same(tableQuery)) $("#table .rows")?.scrollTo(0, 0);
  $("tr.open")?.scrollIntoView({ block: "nearest" });
}

async function poll() {
  try {
    const latest = await get("run");
    const changed = JSON.stringify(latest) !== JSON.stringify(run);
    run = latest;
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

/** Opens the next or previous rollout, turning the page if need be. */
async function step(by) {
  await draw();
  if (!table?.rows.length) return;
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
$("#filters").onchange = ({ target: { name, type, value } }) =>
  (location.hash = link({ [name]: type === "number" && value ? +value : value, page: null })); // .5 is not JSON
$("#clear").onclick = () => (location.hash = linkToUnfiltered());
$("#theme").onclick = switchTheme;
document.documentElement.style.colorScheme = localStorage.theme ?? "";
enqueue(poll);
