// A training run's plots against the policy version.

import { $, count, decimal, empty, fill, h, percent, plural } from "./dom.js";
import { link, route } from "./route.js";
import { searching } from "./table.js";

const COLOURS = 8;
const MARKED_POINTS = 45;
// Each plot's title, how it writes a value, and the filter that finds its rollouts.
const PLOTS = {
  reward: [() => "Reward", decimal, {}],
  tokens: [() => "Sampled tokens", (value) => count(+value.toPrecision(4)), {}],
  truncated: [() => "Truncated", percent, { only: "truncated" }],
  errors: [() => "Errors", percent, { only: "failed" }],
  metric: [() => route().metric, decimal, {}],
  matching: [() => "Matching the filters", percent, {}],
};

export function showCurves(answer) {
  const { curves, versions_per_point: width } = answer;
  if (!curves.length) return fill($("#table"), empty("No rollouts", "Nothing was recorded for this choice."));
  curves.forEach((curve, number) => (curve.colour = `var(--line-${number % COLOURS})`));
  const key = (curve) => h("span.key", { "--colour": curve.colour }, nameOf(curve));
  const notes = [
    "The band is one standard error, over groups.",
    width > 1 && ` Each point covers ${plural(width, "version")}.`,
    answer.unsearched > 0 && ` ${searching(answer)}.`,
  ];
  const plots = Object.keys(PLOTS).filter((name) => name in curves[0].values);
  fill(
    $("#table"),
    h("div.lead", curves.map(key), h("span.grow"), h("small", notes)),
    h("div.plots", plots.map((name) => plot(name, curves.filter((curve) => name in curve.values), width))),
  );
}

const nameOf = ({ taskset, agent }, plot = "reward") => (agent && plot === "reward" ? `${taskset}, ${agent}` : taskset);

function plot(name, curves, width) {
  const [title, written, filter] = PLOTS[name];
  const lines = curves.map((curve) =>
    curve.versions
      .map((version, at) => ({
        curve,
        version,
        value: curve.values[name][at],
        error: (name === "reward" && curve.reward_errors[at]) || 0,
        rollouts: curve.rollouts[at],
      }))
      .filter((point) => point.value !== null),
  );
  const points = lines.flat();
  const versions = [...new Set(curves.flatMap((curve) => curve.versions))].sort((a, b) => a - b);
  const [first, last] = [versions[0], versions.at(-1)];
  const values = points.map((point) => point.value);
  const levels = axis(Math.min(0, ...values), Math.max(0, ...values), name === "reward" ? 5 : 2);
  const x = (version) => (last > first ? (100 * (version - first)) / (last - first) : 50);
  const y = (value) => Math.min(100, Math.max(0, (100 * (levels.at(-1) - value)) / (levels.at(-1) - levels[0])));
  const path = (line, side) => line.map((point) => `${x(point.version)},${y(point.value + side * point.error)}`);
  const stroke = (line) =>
    line.length > 0 && [
      svg("polygon", { points: [...path(line, 1), ...path(line, -1).reverse()].join(" "), fill: line[0].curve.colour }),
      svg("polyline", { points: path(line, 0).join(" "), stroke: line[0].curve.colour }),
    ];
  const dot = (point) => h("i.dot", { "--x": x(point.version), "--y": y(point.value), "--colour": point.curve.colour });
  const column = (version, at) => {
    const [from, to] = [at - 1, at + 1].map((near) => (x(versions[near] ?? version) + x(version)) / 2);
    const said = ({ curve, value, error, rollouts }) =>
      `${nameOf(curve, name)}: ${written(value)}${error ? ` ± ${decimal(error)}` : ""}` +
      ` (${plural(rollouts, "rollout")})`;
    const here = points.filter((point) => point.version === version);
    const label = [`${title()} at version ${version}`, ...here.map(said)].join("\n");
    const href = link({ ...filter, view: null, page: null, min_version: version, max_version: version + width - 1 });
    return h("a.column", { href, title: label, ariaLabel: label, tabIndex: -1, "--x": from, "--to": to });
  };
  const ticks = axis(first, last, name === "reward" ? 8 : 4).filter(
    (tick) => Number.isInteger(tick) && tick >= first && tick <= last,
  );
  const level = (value) =>
    written === percent ? percent(value) : value.toLocaleString("en", { maximumSignificantDigits: 6 });
  return h(
    `figure.plot.${name}`,
    h("figcaption", title(), name === "reward" && h("small", " by policy version")),
    h(
      "div.area",
      levels.map((value) => h("span.level", { "--y": y(value) }, h("small", level(value)))),
      ticks.map((tick) => h("small.tick", { "--x": x(tick) }, count(tick))),
      versions.map(column),
      svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, lines.map(stroke)),
      lines.map((line) => line.length <= (name === "reward" ? MARKED_POINTS : 1) && line.map(dot)),
    ),
  );
}

/** Round values, about `steps` apart, that reach from `low` to `high`. */
function axis(low, high, steps) {
  const rough = (high - low || 1) / steps;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * (1 - 1e-9));
  const from = Math.floor(low / step + 1e-9);
  const to = Math.max(from + 1, Math.ceil((high === low ? low + 1 : high) / step - 1e-9));
  return Array.from({ length: to - from + 1 }, (_, at) => (from + at) * step);
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}
