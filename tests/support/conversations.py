"""Runs a coroutine as a rollout's harness, to drive a `Session` call by call."""

from envserver import Harness, HarnessConfig, Task, Taskset, TasksetConfig, reward
from tests.support.rollouts import name_of, rollout


class Scored(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="Hi")]

    @reward
    async def one(self, task, rollout):
        return 1.0


def user(text):
    return {"role": "user", "content": text}


def harness_of(agent):
    class Scripted(Harness[HarnessConfig]):
        async def run(self, episode):
            await agent(episode.session)

    return name_of(Scripted)


async def converse(agent, engine, taskset=Scored, **settings):
    """The output of a rollout whose harness is `await agent(session)`."""
    return await rollout(taskset, engine.url, harness=harness_of(agent), **settings)


def chat_for(turns, text="More.", tools=None):
    """An agent that echoes each reply, and asks for another."""

    async def agent(session):
        messages = [user("Hi")]
        for _ in range(turns):
            messages += [(await session.complete(messages, tools)).message, user(text)]

    return agent


def through(engine, client, **inference):
    """The settings that reach a `TokenEngine` by a client."""
    return {"model": "base", "inference": {"client": client, **inference}}


def assert_exact(output, calls):
    """The token contract, against the engine's own record of the calls that it answered."""
    assert output.error is None
    turns = []
    for turn in output.trajectory:
        branch = output.branches[turn.branch]
        ids, logprobs = branch.token_ids.tolist(), branch.logprobs.tolist()
        turns.append((ids[: turn.start], ids[turn.start : turn.end], logprobs[turn.start : turn.end]))
    assert sorted(turns) == sorted((call.prompt_ids, call.token_ids, call.logprobs) for call in calls)
    for index, branch in enumerate(output.branches):
        spans = [range(turn.start, turn.end) for turn in output.trajectory if turn.branch == index]
        trained = [position for position, bit in enumerate(branch.loss_mask) if bit]
        assert trained == [position for span in spans for position in span]
        assert len(branch.token_ids) == len(branch.logprobs) == len(branch.loss_mask) == spans[-1].stop
        assert not any(value for value, bit in zip(branch.logprobs, branch.loss_mask, strict=True) if not bit)
