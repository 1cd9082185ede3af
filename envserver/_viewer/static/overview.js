// The run as a whole: its title, warnings, figures, distribution and filters.

import { $, count, decimal, fill, h, percent, plural } from "./dom.js";
import { cleared, FILTERS, link, route } from "./route.js";

export function showRun(run) {
  const { figures } = run;
  document.title = `${run.taskset} · envserver`;
  const which = run.folders.length > 1 ? run.folders[0] : run.model;
  fill($("#title"), h("h1", run.taskset), h("span.model", which), progress(run));
  fill($("#settings pre"), run.settings);
  fill(
    $("#notices"),
    notices(run).map((text) => text && h("p", text)),
  );
  const failed = Object.values(figures.errors).reduce((sum, number) => sum + number, 0);
  const share = (number, only) =>
    number
      ? h(
          "a",
          { href: link({ only, page: null }), title: plural(number, "rollout") },
          percent(number / figures.rollouts),
        )
      : "0%";
  const figure = (name, value) => h("div", h("dt", name), h("dd", value));
  fill(
    $("#figures"),
    figure("Reward", decimal(figures.reward)),
    figure("Rollouts", count(figures.rollouts)),
    figure("Tasks", count(figures.tasks)),
    figure("Errors", share(failed, "failed")),
    figure("Not scored", share(figures.unscored, "unscored")),
    figure("Truncated", share(figures.truncated, "truncated")),
  );
  const { tasksets, agents, metrics } = run.contents;
  const uncounted = (names) => Object.fromEntries(names.map((name) => [name, null]));
  offer("taskset", "All tasksets", Object.keys(tasksets).length > 1 ? tasksets : {});
  offer("agent", "Mean of agents", uncounted(agents));
  offer("stop", "Any stop", figures.stops);
  offer("error", "Any error type", figures.errors);
  offer("metric", "Metric", uncounted(metrics));
  $("#versions").hidden = !hasVersions(run);
}

export const hasVersions = ({ contents: { versions } }) => versions !== null && versions[1] > versions[0];
const control = (name) => $(`#run [name=${name}]`);

function progress(run) {
  if (run.loading) return h("span.tag.live", `reading, ${percent(run.bytes_read / run.bytes)}`);
  if (!run.finished && run.kind === "recorded") return h("span.tag.live", "recording");
  if (!run.finished && run.kind === "eval") {
    return h("span.tag.live", `unfinished: ${count(run.figures.rollouts)} of ${count(run.expected)}`);
  }
  return h("span.faint", new Date(run.started).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
}

function notices(run) {
  const lines = run.first_damaged.join(", ") + (run.damaged > run.first_damaged.length ? ", …" : "");
  const { share = 1, dropped = {} } = run.recording ?? {};
  const drops = Object.entries(dropped).map(([cause, number]) => `${count(number)} (${cause.replace("_", " ")})`);
  return [
    share < 1 && `${percent(share)} of the groups were recorded, and every failure. The plots use that share alone.`,
    drops.length > 0 && `Rollouts that could not be recorded: ${drops.join(", ")}.`,
    run.damaged > 0 && `Left out: ${plural(run.damaged, "damaged line")} of results.jsonl (${lines}).`,
    run.half_written && "The last line of results.jsonl is half written. It is left out until it is whole.",
  ];
}

function offer(name, any, counts) {
  const select = control(name);
  if (select.matches(":focus")) return; // new options would close its list
  const chosen = route()[name];
  const options = Object.entries(chosen ? { [chosen]: null, ...counts } : counts);
  fill(
    select,
    new Option(any, ""),
    options.map(([value, number]) => new Option(number === null ? value : `${value} (${count(number)})`, value)),
  );
  select.value = chosen ?? "";
  select.hidden = !options.length;
}

/** Only those that changed are set, since another may be half typed. */
export function showFilters(before) {
  const place = route();
  for (const name of FILTERS) if (place[name] !== before[name]) control(name).value = place[name] ?? "";
  $("#bounds").hidden = !place.metric;
  control("within").hidden = !place.text;
  $("#clear").hidden = !FILTERS.some((name) => name in place);
}

export const linkToUnfiltered = () => link(cleared([...FILTERS, "page"]));

export function showHistogram({ low, high, bars }) {
  const tallest = Math.max(1, ...bars.map((bar) => bar.count));
  const column = ({ count: all, matching, least, most }, number) => {
    if (!all) return h("span.bar");
    const range = least === most ? decimal(least) : `${decimal(least)} to ${decimal(most)}`;
    const label = `${plural(all, "rollout")} with reward ${range}`;
    const href = link({ min: least, max: most, page: null });
    const sizes = { "--all": all / tallest, "--matching": matching / all, "--level": number / (bars.length - 1) };
    return h("a.bar", { href, title: label, ariaLabel: label, ...sizes }, h("i"));
  };
  const ticks = [low, low / 2 + high / 2, high].map((value) => h("span", +value.toPrecision(4)));
  fill($("#histogram"), h("h2", "Reward distribution"), h("div.bars", bars.map(column)), h("div.axis", ticks));
}
