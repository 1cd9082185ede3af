"""Plays a scripted agent on a container taskset."""

import asyncio

from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker


async def attempt(taskset, options, commands, at_once=4, runtime=None, **settings):
    """The output of one rollout for each command, which is all that its agent runs."""

    def agent(body):
        is_done = body["messages"][-1]["role"] == "tool"
        return "Done." if is_done else Say(tool_calls=[(tool, {argument: commands[body["seed"]]})])

    async def one(seed):
        async with slots:
            return await run(sampling={"seed": seed})

    tool, argument = ("shell", "script") if "harness" in settings else ("bash", "command")
    slots = asyncio.Semaphore(at_once)
    with StandIn(agent) as engine:
        async with worker(taskset, engine.url, options, runtime={"pull": False, **(runtime or {})}, **settings) as run:
            return [output for [output] in await asyncio.gather(*map(one, range(len(commands))))]


async def play(taskset, options, commands, **settings):
    outputs = await attempt(taskset, options, commands, **settings)
    assert [output.error for output in outputs] == [None] * len(commands)
    return outputs


async def check_rewards(taskset, options, wanted):
    """`wanted` maps each command to its reward."""
    outputs = await play(taskset, options, list(wanted))
    rewards = {command: output.reward for command, output in zip(wanted, outputs, strict=True)}
    assert rewards == wanted, [(output.info, output.completion[1:2]) for output in outputs]
    return outputs
