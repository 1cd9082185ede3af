"""Going on from a turn of an earlier rollout, and scoring one again."""

import itertools
import shutil
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from envserver import Harness, HarnessConfig, State, Task, Taskset, TasksetConfig, Toolset, reward, to_arrays
from tests.support import coins
from tests.support.conversations import assert_exact, through, user
from tests.support.engine import Fail, Say, StandIn
from tests.support.rollouts import name_of, worker
from tests.support.token_engine import Sample, TokenEngine, write_tokenizer


class Game(Task):
    steps: list[tuple[str, str]] = []  # noqa: RUF012


class Duel(Taskset[Game, TasksetConfig]):
    agents = ("a", "b")

    def load_tasks(self):
        return []

    @reward
    async def win(self, task, rollout):
        return {"a": 1.0, "b": -1.0}


class Stepper(Harness[HarnessConfig]):
    async def run(self, episode):
        histories, heard = {}, "Begin"
        for name, action in [("a", "go on"), *episode.task.steps]:
            history = histories.setdefault(name, [])
            del history[{"go on": len(history), "rewind": max(0, len(history) - 2), "restart": 0}[action] :]
            history.append(user(heard))
            history.append((await episode.agent(name, train=name != "referee").complete(history)).message)
            heard = history[-1]["content"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    # "h", "e" is a split that the tokenizer never makes, so only the sampled ids can bring it back.
    replies = (Sample([*b"he", *str(number).encode()]) for number in itertools.count())
    with TokenEngine(write_tokenizer(tmp_path_factory.mktemp("tokenizer")), lambda prompt: next(replies)) as engine:
        yield engine


def trained_tokens(output):
    arrays = to_arrays([output])
    return sorted(zip(*(each[arrays.loss_mask].tolist() for each in (arrays.token_ids, arrays.reward)), strict=True))


def check(output, calls):
    """Each token that the engine sampled for a trained agent has loss once, under that agent's reward."""
    calls = [call for call in calls if call.body.get("return_token_ids")]
    live = [turn for turn in output.trajectory if not turn.replayed]
    assert_exact(replace(output, trajectory=live), calls)
    rewards = [{"a": 1.0, "b": -1.0}[turn.agent] for turn in live]
    expected = [(token, reward) for call, reward in zip(calls, rewards, strict=True) for token in call.token_ids]
    assert trained_tokens(output) == sorted(expected)


steps = st.lists(
    st.tuples(st.sampled_from(["a", "b", "referee"]), st.sampled_from(["go on", "go on", "rewind", "restart"])),
    max_size=7,
)


@pytest.mark.parametrize("client", ["chat", "tokens"])
@settings(max_examples=25)
@given(steps, st.lists(st.integers(0, 8), min_size=1, max_size=2))
async def test_every_sampled_token_is_trained_once_and_no_other(engine, client, steps, cuts):
    async with worker(Duel, engine.url, harness=name_of(Stepper), **through(engine, client)) as run:
        engine.calls.clear()
        [output] = await run(task={"steps": steps})
        check(output, engine.calls)
        for turns in (cut % (len(output.trajectory) + 1) for cut in cuts):
            engine.calls.clear()
            parent, [output] = output, await run(task={"steps": steps}, prefix=output.prefix(turns))
            check(output, engine.calls)
            assert [turn.replayed for turn in output.trajectory] == [at < turns for at in range(len(parent.trajectory))]


async def test_a_child_goes_on_from_the_parents_very_ids(engine):
    task = {"steps": [("a", "go on")] * 3}
    async with worker(Duel, engine.url, harness=name_of(Stepper), **through(engine, "tokens")) as run:
        [parent] = await run(task=task)
        children = await run(task=task, n=2, prefix=parent.prefix(turns=2))
    start = parent.trajectory[2].start
    for [branch] in (child.branches for child in children):
        assert branch.token_ids[:start] == parent.branches[0].token_ids[:start]
        assert branch.token_ids[start:] != parent.branches[0].token_ids[start:]
        assert branch.loss_mask.tolist().index(1) == start


class Count(State):
    lines: int = 0


class Notebook(Toolset):
    async def note(self, rollout, text: str) -> str:
        """Add a line to a file."""
        rollout.state.lines += 1
        result = await (await rollout.runtime()).run(["sh", "-c", 'echo "$0" >> notes; cat notes', text])
        return result.stdout + rollout.info.get("noise", "")


class Notes(Taskset[Task, TasksetConfig]):
    runtime, state, toolsets = "sandbox", Count, (Notebook,)
    is_noisy = False

    def load_tasks(self):
        return [Task(prompt="Take notes.")]

    async def setup(self, task, rollout):
        rollout.info["noise"] = uuid.uuid4().hex if self.is_noisy else ""

    @reward
    async def lines(self, task, rollout):
        rollout.info["notes"] = (await (await rollout.runtime()).read("notes")).decode().split()
        return rollout.state.lines


def note_taker():
    words = (f"word{number}" for number in itertools.count())
    return StandIn(lambda body: Say(tool_calls=[("note", {"text": next(words)})] * (len(body["messages"]) < 10)))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_children_of_turn_three_see_its_files_and_state_and_a_replay_scores_the_same():
    with note_taker() as engine:
        async with worker(Notes, engine.url) as run:
            [parent] = await run()
            children = await run(n=2, prefix=parent.prefix(turns=3))
            sampled = len(engine.calls)
            [again] = await run(prefix=replace(parent.prefix(), replay_only=True))
    assert (parent.reward, sampled, len(engine.calls)) == (5, 6 + 2 * 3, sampled)
    notes = [child.info["notes"] for child in children]
    assert [(child.reward, each[:3]) for child, each in zip(children, notes, strict=True)] == [
        (5, parent.info["notes"][:3])
    ] * 2
    assert len({word for each in (parent.info["notes"], *notes) for word in each[3:]}) == 6
    assert (again.reward, again.info, again.stop_condition) == (5, parent.info, "completed")


class Noisy(Notes):
    runtime, is_noisy = "subprocess", True


@pytest.mark.parametrize("turns", [1, 3])
async def test_an_environment_that_answers_differently_is_an_error_unless_allowed(turns):
    with note_taker() as engine:
        async with worker(Noisy, engine.url) as run:
            [parent] = await run()
            [strict] = await run(prefix=parent.prefix(turns))
            [lenient] = await run(prefix=parent.prefix(turns, allow_divergence=True))
    assert (strict.reward, strict.error.type) == (None, "ReplayDiverged")
    assert "message 2 was" in strict.error.message
    assert (lenient.reward, lenient.metrics["diverged"]) == (5, 1)
    assert lenient.info["notes"][:turns] == parent.info["notes"][:turns]


async def test_a_replay_ends_as_its_parent_did_when_a_limit_ended_that():
    class Quiet(Noisy):
        is_noisy = False

    with note_taker() as engine:
        async with worker(Quiet, engine.url, limits={"max_turns": 2}) as run:
            [parent] = await run()
        async with worker(Quiet, engine.url) as run:
            [again] = await run(prefix=replace(parent.prefix(), replay_only=True))
    assert (again.reward, again.stop_condition, again.is_truncated, len(engine.calls)) == (2, "max_turns", True, 2)


@pytest.mark.parametrize("reuse_verdicts", [True, False])
async def test_a_replay_repeats_the_user_and_asks_the_judge_only_if_told_to(reuse_verdicts):
    with StandIn(
        lambda body: "Verdict: yes" if len(body["messages"]) > 1 else Say(tool_calls=[("pick", {})])
    ) as engine:
        async with worker(coins.__file__, engine.url) as run:
            [parent] = await run()
            engine.calls.clear()
            engine.script = lambda body: "Verdict: no"
            [again] = await run(prefix=replace(parent.prefix(), replay_only=True, reuse_verdicts=reuse_verdicts))
    assert (again.reward, len(engine.calls)) == ((parent.reward, 0) if reuse_verdicts else (parent.reward - 1, 1))


async def test_a_replay_does_not_ask_a_user_that_its_parent_never_heard():
    def script(body):
        if body["messages"][0]["role"] != "system":
            return "Done." if len(body["messages"]) > 1 else Say(tool_calls=[("pick", {})])
        return "Verdict: yes" if "grader" in body["messages"][0]["content"] else Fail(400, "maximum context length")

    with StandIn(script) as engine:
        async with worker(coins.__file__, engine.url) as run:
            [parent] = await run()
            engine.script = lambda body: Fail(404)
            [again] = await run(prefix=replace(parent.prefix(), replay_only=True, reuse_verdicts=True))
    assert (again.reward, again.stop_condition) == (parent.reward, "context_length")


async def test_a_prefix_whose_indexes_are_wrong_is_refused(engine):
    async with worker(Duel, engine.url, harness=name_of(Stepper), **through(engine, "chat")) as run:
        [parent] = await run(task={})
        parent.parents = [1, 0]
        [child] = await run(task={}, prefix=parent.prefix())
    assert child.error.type == "InvalidTask"
