"""Runs a conversation as a rollout, and computes what its logprobs should be."""

import numpy as np

from envserver._embedded.checkpoint import Checkpoint
from envserver._embedded.llama import KVCache, Llama
from tests.support.conversations import converse, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
        },
    }
]
TEMPLATE_TOKENS = len("user\n\nassistant\n") + 3
"""What the template adds to one message."""


async def talk(engine, client, prompt, turns=1, tools=None, options=None, settings=None, **sampling):
    """Return a scored rollout in which each reply is echoed, and answered by a tool or by the user."""

    async def agent(session):
        messages = [user(prompt)]
        for _ in range(turns):
            reply = (await session.complete(messages, tools, options)).message
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "3"} for c in reply.get("tool_calls", ())]
            messages += [reply, *(results or [user("More.")])]

    output = await converse(agent, engine, sampling=sampling, **engine.settings(client) | (settings or {}))
    assert (output.error, output.reward) == (None, 1)
    return output


def sampled(output):
    """Return the ids that each turn sampled."""
    return [output.branches[turn.branch].token_ids[turn.start : turn.end].tolist() for turn in output.trajectory]


def forward_pass(folder, ids, temperature=1):
    """Return, for each token but the first, the logprobs of the whole vocabulary at its position."""
    model = Llama(Checkpoint(str(folder)))
    logits = model.logits(model.forward([(KVCache(model.config), list(ids[:-1]))])[0]).astype(float) / temperature
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def largest_gap(folder, branch, logprobs=None, temperature=1):
    """Return how far the sampled tokens' logprobs are from those of a forward pass over the branch."""
    ids, mask = np.asarray(branch.token_ids), np.asarray(branch.loss_mask, bool)
    expected = forward_pass(folder, ids, temperature)[np.arange(len(ids) - 1), ids[1:]]
    return np.abs(expected - np.asarray(branch.logprobs if logprobs is None else logprobs)[1:])[mask[1:]].max()
