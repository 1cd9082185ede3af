"""Gives each rollout its own list of replies."""

import asyncio
import inspect
import itertools
from pathlib import Path

from tests.support.engine import Say

SAMPLES = Path(__file__).parent / "samples"


class Scripts:
    """A stand-in's script. It tells rollouts apart by their sampling seed, and repeats a list's last reply."""

    def __init__(self):
        self._replies = {}
        self._seeds = itertools.count(0, 100)

    async def __call__(self, body):
        if "seed" not in body:  # an untrained agent's call
            return "Noted."
        replies = self._replies[body["seed"] // 100 * 100]
        reply = replies[min(len(replies) - 1, sum(said["role"] == "assistant" for said in body["messages"]))]
        reply = reply(body) if callable(reply) else reply
        return await reply if inspect.isawaitable(reply) else reply

    def sampling(self, *replies):
        self._replies[seed := next(self._seeds)] = replies
        return {"seed": seed}


def player(engine, run):
    """Returns `await play(*replies, example_id=0, task=None)`, which gives one output."""

    async def play(*replies, example_id=0, **spec):
        [output] = await run(example_id, sampling=engine.script.sampling(*replies), **spec)
        return output

    return play


def call(name, arguments=None, **named):
    return Say(tool_calls=[(name, arguments or named)])


def heard(output, role):
    return [message["content"] for message in (*output.prompt, *output.completion) if message["role"] == role]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
