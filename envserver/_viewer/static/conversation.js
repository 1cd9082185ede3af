import { advantage, count, empty, fill, h, plural } from "./dom.js";
import { link, linkToRollout, route } from "./route.js";

const FOLD_CHARS = 4000;
const ROLES = ["system", "user", "assistant", "tool"];

export function conversation(rollout) {
  const { threads } = rollout;
  if (!rollout.messages.length) return empty("No messages", "This rollout ended before its first model call.");
  const chosen =
    threads[route().thread] ??
    ownThreads(rollout).reduce((longest, thread) => (thread.length < longest.length ? longest : thread));
  const last = threads.findLast((thread) => agentOf(rollout, thread) === agentOf(rollout, chosen));
  const choice = (thread, number) =>
    h(
      `a.chip.${thread === chosen ? "on" : ""}`,
      { href: link({ thread: number }) },
      `Thread ${number} `,
      agentOf(rollout, thread) && h("b", agentOf(rollout, thread), " "),
      h("small", `(${plural(thread.length, "message")})`),
    );
  return [
    threads.length > 1 && h("nav.chips.threads", threads.map(choice)),
    h(
      "div.messages",
      chosen.map((node, depth) => [depth > 0 && fork(threads, chosen, depth), message(rollout, node)]),
      chosen !== last && divider("The rollout ends in", threadLink(threads.indexOf(last))),
      answer(rollout),
    ),
  ];
}

/** Who gave a thread's last reply, if the taskset names its agents. */
const agentOf = (rollout, thread) => rollout.turns.findLast((turn) => thread.includes(turn.message))?.agent;

/** The chosen agent's threads, or all of them. */
export function ownThreads(rollout) {
  const own = rollout.threads.filter((thread) => agentOf(rollout, thread) === route().agent);
  return own.length ? own : rollout.threads;
}

/** A judge's or a simulated user's side of the rollout. Its last reply, the verdict, shows while it is closed. */
export function untrained(agent) {
  const used = (name) => count(agent.turns.reduce((sum, turn) => sum + turn.usage[name], 0));
  const calls = plural(agent.turns.length, "call");
  const usage = `${calls} · ${used("prompt_tokens")} tokens read, ${used("completion_tokens")} sampled`;
  const last = agent.turns.at(-1);
  return h(
    "section.untrained",
    h(
      "details",
      h("summary", h("b", agent.name), " ", h("span.faint", `not trained · ${agent.model} · ${usage}`)),
      h("div.messages", agent.messages.map((_, node) => message(agent, node))),
    ),
    last && agent.messages[last.message] && message(agent, last.message),
  );
}

/** Links to the threads that share `depth` messages with the chosen one, and then leave it. */
function fork(threads, chosen, depth) {
  const leaves = (thread) => thread[depth] !== chosen[depth] && thread[depth - 1] === chosen[depth - 1];
  const links = threads.flatMap((thread, number) => (leaves(thread) ? threadLink(number) : []));
  return links.length > 0 && divider("Forks here to", links);
}

const threadLink = (number) => h("a", { href: link({ thread: number }) }, `thread ${number}`);
const divider = (label, links) => h("div.fork", h("span", label), links);

export const answer = (rollout) =>
  rollout.answer !== null && h("div.message.answer", h("div.role", h("b", "expected answer")), text(rollout.answer));

export function message(rollout, node) {
  const { role, name, parts } = rollout.messages[node];
  const turn = rollout.turns.find((turn) => turn.message === node);
  const labels = [turn?.agent, name].filter(Boolean).map((label) => h("code", label));
  return h(
    `article.message.${ROLES.includes(role) ? role : ""}`,
    h("div.role", h("b", role), labels, turn && turnFacts(rollout, turn)),
    parts.length ? parts.map(part) : h("span.faint", "(empty)"),
  );
}

function turnFacts(rollout, { finish_reason, usage, branch, start, credit, replayed }) {
  const tokens = plural(usage.completion_tokens, "token");
  return h(
    "span.turn",
    replayed && h("span.tag", "replayed"),
    Boolean(credit) && h("span.credit", "credit ", advantage(credit)),
    h(finish_reason === "length" ? "span.tag.warn" : "span", finish_reason),
    branch == null
      ? h("span", tokens)
      : h("a", { href: linkToRollout(rollout.id, { tab: "tokens", branch, at: start }) }, tokens),
  );
}

function part({ kind, text: content = "", name, arguments: values }) {
  switch (kind) {
    case "text":
      return text(content);
    case "reasoning":
      return h("details.reasoning", { open: true }, h("summary", "Reasoning"), text(content));
    case "image":
      return h("img", {
        src: content,
        alt: "An image in the message",
        onclick: (event) => event.target.classList.toggle("full"),
      });
    case "call":
      return h("div.call", h("code", name), values ? fields(values) : text(content));
    default:
      return h("div.data", name && h("code", name), text(content));
  }
}

export const fields = (values) =>
  h(
    "dl.fields",
    Object.entries(values).map(([name, value]) => [h("dt", name), h("dd", text(value))]),
  );

function text(content) {
  if (content.length <= FOLD_CHARS) return h("div.text", content);
  const hidden = content.length - FOLD_CHARS / 2;
  const more = h("button.more", { onclick: () => fill(element, content) }, `Show ${count(hidden)} more characters`);
  const element = h("div.text", content.slice(0, FOLD_CHARS / 4), more, content.slice(-FOLD_CHARS / 4));
  return element;
}
