import { answer, message, ownThreads } from "./conversation.js";
import { advantage, decimal, h, outcome, pager, plural } from "./dom.js";
import { get, link, linkToRollout, route } from "./route.js";

export const loadGroup = (rollout) => get("group", { id: rollout.id, page: route().members });

export const groupPager = ({ size, page, pages }) =>
  pager(`${plural(size, "rollout")} in this group, the highest reward first`, page, pages, (members) =>
    link({ members }),
  );

export async function group(rollout) {
  const found = await loadGroup(rollout);
  const shared = sharedStart(found.rollouts);
  const column = (member) =>
    h(
      `section.member.${member.id === rollout.id ? "open" : ""}`,
      h(
        "div.summary",
        h("a", { href: linkToRollout(member.id, { tab: null }) }, `#${member.line}`),
        h("strong.number", decimal(member.reward)),
        advantage(member.advantage),
        outcome(member, member.errors.at(-1)?.type),
      ),
      ownThreads(member).length > 1 && h("span.faint", `The last of ${ownThreads(member).length} threads`),
      ownThreads(member)
        .at(-1)
        .slice(shared.length)
        .map((node) => message(member, node)),
      errors(member),
    );
  return [
    h(
      "div.messages.shared",
      shared.map((node) => message(found.rollouts[0], node)),
      answer(rollout),
    ),
    groupPager(found),
    h("div.members", found.rollouts.map(column)),
  ];
}

/** The messages that all of them start with, up to the first reply, as nodes of the first rollout. */
function sharedStart(rollouts) {
  const [first] = rollouts;
  const thread = ownThreads(first).at(-1);
  const spelt = (member, depth) => JSON.stringify(member.messages[ownThreads(member).at(-1)[depth]]);
  const end = thread.findIndex(
    (node, depth) =>
      first.turns.some((turn) => turn.message === node) ||
      rollouts.some((member) => spelt(member, depth) !== spelt(first, depth)),
  );
  return end < 0 ? thread : thread.slice(0, end);
}

export const errors = (rollout) =>
  rollout.errors.map(({ type, stage, message }) =>
    h("div.message.failure", h("div.role", h("b", type), `in ${stage}`), h("div.text", message)),
  );
