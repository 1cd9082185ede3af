import { count, decimal, empty, fill, h, pager, percent } from "./dom.js";
import { get, link, route } from "./route.js";

/** 0 for a certain token, and 1 from a probability of about 0.7% down. */
const surprise = (logprob) => Math.sqrt(Math.min(1, Math.max(0, -logprob / 5)));

export async function tokens(rollout) {
  if (!rollout.branches) return empty("No tokens", "The endpoint gave no token ids, or no model call was answered.");
  const { branch = 0, at, ids } = route();
  const turns = rollout.turns.filter((turn) => turn.branch === +branch);
  const page = await get("tokens", { id: rollout.id, branch, at: at ?? turns[0]?.start });
  const asText = page.texts && !ids;
  const hint = page.texts
    ? "Point at a token for its id and logprob."
    : "Start the viewer with --tokenizer to see text.";
  const readout = h("div.readout", h("span.faint", hint));
  const chip = (on, changes, label) => h(`a.chip.${on ? "on" : ""}`, { href: link(changes) }, label);
  const agentOf = (number) => (rollout.turns.find((turn) => turn.branch === number)?.agent ?? "").replace(/^./, ", $&");
  const last = page.start + page.token_ids.length - 1;
  const size = page.page_tokens;
  return [
    h(
      "nav.chips",
      Array.from({ length: rollout.branches }, (_, number) =>
        chip(number === +branch, { branch: number, at: null }, `Branch ${number}${agentOf(number)}`),
      ),
      h(
        "span.faint.grow",
        `${count(page.length)} tokens, ${count(page.sampled)} sampled, mean logprob ${decimal(page.mean_logprob)}`,
      ),
      page.texts && [chip(asText, { ids: null }, "Text"), chip(!asText, { ids: 1 }, "Ids")],
    ),
    map(page),
    h(
      "nav.jumps",
      turns.map((turn) => h("a", { href: link({ at: turn.start ?? 0 }) }, `turn ${rollout.turns.indexOf(turn) + 1}`)),
      page.least_likely !== null && h("a", { href: link({ at: page.least_likely }) }, "least likely token"),
      h("span.grow"),
      h("span.legend", h("span.token", "mask 0"), "sampled: likely", h("i.ramp"), "unlikely"),
    ),
    stream(page, asText, at, readout),
    h(
      "div.foot",
      readout,
      pager(`${count(page.start)} to ${count(last)}`, page.start / size, Math.ceil(page.length / size), (to) =>
        link({ at: to * size }),
      ),
    ),
  ];
}

function map({ map: cells, length, start, token_ids }) {
  const cell = (logprob, number) =>
    h(logprob === null ? "i" : "i.sampled", {
      "--surprise": surprise(logprob),
      onclick: () => (location.hash = link({ at: Math.ceil((number * length) / cells.length) })),
    });
  const frame = token_ids.length < length && h("b", { "--from": start / length, "--share": token_ids.length / length });
  return h("div.map", { title: "The whole branch. Click to go there." }, cells.map(cell), frame);
}

function stream(page, asText, at, readout) {
  const describe = (offset) => {
    const logprob = page.logprobs[offset];
    const facts = [
      `position ${count(page.start + offset)}`,
      `id ${page.token_ids[offset]}`,
      `mask ${page.loss_mask[offset]}`,
    ];
    if (page.loss_mask[offset]) facts.push(`logprob ${logprob.toFixed(4)}`, `p ${percent(Math.exp(logprob))}`);
    fill(
      readout,
      page.texts && h("code", JSON.stringify(page.texts[offset])),
      facts.map((fact) => h("span", fact)),
    );
  };
  const token = (id, offset) => {
    const properties = {
      onpointermove: () => describe(offset),
      onclick: () => (location.hash = link({ at: page.start + offset })),
    };
    const element = h("span.token", properties, asText ? page.texts[offset].replaceAll("\n", "↵\n") : id);
    if (page.loss_mask[offset]) {
      element.classList.add("sampled");
      element.style.setProperty("--surprise", surprise(page.logprobs[offset]));
    }
    if (page.start + offset === +at) {
      element.classList.add("target");
      describe(offset);
    }
    return element;
  };
  return h(`div.stream.${asText ? "" : "ids"}`, { tabIndex: -1 }, page.token_ids.map(token));
}
