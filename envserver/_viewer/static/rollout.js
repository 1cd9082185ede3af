// The pane of the open rollout.

import { conversation, fields, untrained } from "./conversation.js";
import { advantage, decimal, duration, empty, h, outcome, plural, taskName } from "./dom.js";
import { errors, group } from "./group.js";
import { get, link, linkToTable } from "./route.js";
import { timeline } from "./timeline.js";
import { tokens } from "./tokens.js";

export const TABS = {
  conversation: (rollout) => [errors(rollout), conversation(rollout), rollout.untrained.map(untrained)],
  tokens,
  group,
  timeline,
  fields: (rollout) => fields(rollout.facts),
};

export async function rolloutPane({ id, tab }) {
  const shown = Object.hasOwn(TABS, tab) ? tab : "conversation";
  const rollout = await get("rollout", { id });
  const body = await Promise.resolve(TABS[shown](rollout)).catch((error) =>
    empty("This cannot be shown", error.message),
  );
  const tabLink = (name) => h(`a.${name === shown ? "on" : ""}`, { href: link({ tab: name }) }, name);
  return [head(rollout), h("nav.tabs", Object.keys(TABS).map(tabLink)), h("div.body", { tabIndex: -1 }, body)];
}

function head(rollout) {
  const fact = (name, value) => h("span", h("span.faint", name), " ", value);
  const reward = ([agent, value]) => fact(agent ? `reward of ${agent}` : "reward", h("strong.number", decimal(value)));
  const named = Object.entries(rollout.rewards);
  const rewards = named.length || rollout.reward === null ? named : [[null, rollout.reward]];
  return h(
    "div.head",
    h(
      "div.summary",
      h("h2", `Rollout #${rollout.line}`),
      h(
        "span.faint",
        `${rollout.taskset} ${taskName(rollout.task)} · `,
        `${plural(rollout.turns.length, "turn")} · ${duration(rollout.timing.total)}`,
      ),
      outcome(rollout, rollout.errors.at(-1)?.type),
      h("span.grow"),
      h("a.button", { href: linkToTable() }, "Close"),
    ),
    h(
      "div.scores",
      rewards.length ? rewards.map(reward) : h("strong", "Not scored"),
      rollout.reward !== null && fact("vs group", advantage(rollout.advantage)),
      Object.entries(rollout.metrics).map(([name, value]) =>
        fact(name, Number.isInteger(value) ? value : decimal(value)),
      ),
    ),
  );
}
