"""Small environments of our own, on the real verifiers 0.4."""

import asyncio
import contextlib

import pytest
import pytest_asyncio

from envserver import ConfigError
from tests.envserver.published.scripts import SAMPLES, call, heard, player, until
from tests.support import peers
from tests.support.engine import Fail
from tests.support.rollouts import worker

pytestmark = pytest.mark.asyncio(loop_scope="module")


@contextlib.asynccontextmanager
async def verifiers(engine, scratch, env, settings=None, **options):
    options |= {"env": env, "venv": peers.gateway_client_python()}
    async with contextlib.AsyncExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PRIME_INFERENCE_URL", raising=False)
            patch.setenv("HOME", str(scratch))
            patch.setenv("PYTHONPATH", str(SAMPLES))
            run = await stack.enter_async_context(worker("verifiers", engine.url, options, **settings or {}))
        yield player(engine, run)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def play(engine, tmp_path_factory):
    async with verifiers(engine, tmp_path_factory.mktemp("home"), "sample-v1", {"limits": {"max_turns": 4}}) as play:
        yield play


async def test_a_task_is_scored_by_its_own_rewards(play):
    right, wrong = await play("7", example_id=3), await play("8", example_id=3)
    assert (right.reward, wrong.reward, right.answer, right.info) == (2.5, 0.5, "7", {"verb": "7"})
    assert right.metrics == {"reward": 2.5, "right": 1, "obedient": 0.5, "wrote": 0}
    assert (heard(right, "user"), right.stop_condition) == (["3 + 4"], "completed")
    assert (await play("9", task={"prompt": "4 + 5", "answer": "9"})).reward == 2.5
    assert (await play("give up")).stop_condition == "gave_up"


async def test_the_policys_commands_run_in_our_sandbox_where_rewards_find_its_files(play, engine):
    command = f"printf ab > note; ls {SAMPLES}"
    output = await play(call("bash", command=command), call("edit", path="note", old_str="b", new_str="bcd"), "written")
    assert "No such file" in heard(output, "tool")[0]
    assert output.metrics["wrote"] == 4
    [branch] = output.branches
    assert list(branch.token_ids) == engine.calls[-1].prompt_ids + engine.calls[-1].token_ids


async def test_the_policys_mistakes_and_limits_are_scored(play):
    output = await play(
        call("bash", r'{"command": "\ud800"}'), call("nothing"), call("bash", command=3), call("edit", "[]")
    )
    assert (output.reward, output.stop_condition, output.is_truncated) == (0.5, "max_turns", True)
    assert all(text.startswith("error: ") for text in heard(output, "tool"))
    slow = await play(call("bash", command="sleep 1000"), task={"prompt": "Wait.", "time_limit": 2})
    assert (slow.reward, slow.stop_condition) == (0.5, "timeout")


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        ("raise", "ScoringError", "ZeroDivisionError"),
        ("skip", "ScoringError", "wrote needs a runtime"),
        ("judge", "TasksetError", "its vendor's service"),
        (Fail(403), "InferenceError", "scripted"),
    ],
)
async def test_a_fault_has_no_reward_even_if_the_environment_catches_it(play, reply, kind, words):
    output = await play(reply)
    assert (output.reward, output.error.type) == (None, kind)
    assert words in output.error.message


async def test_blocking_code_holds_up_no_other_rollout_and_is_not_the_policys_time(play, tmp_path):
    blocked = asyncio.create_task(play(f"block {tmp_path}", task={"prompt": "Block.", "time_limit": 2}))
    await until((tmp_path / "blocking").exists)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(play("hang"), 2.5)
    assert (await play("4")).reward == 2.5
    (tmp_path / "go").touch()
    assert ((await blocked).reward, (await blocked).stop_condition) == (0.5, "completed")


async def test_each_seat_has_its_own_branch_and_reward(engine, tmp_path):
    async with verifiers(engine, tmp_path, "duel_v1") as play:
        output = await play(lambda body: "5" if body["messages"][-1]["content"] == "You are a." else "2")
    assert output.rewards == {"a": 6, "b": -6}
    assert [(branch.agent, branch.reward) for branch in output.branches] == [("a", 6), ("b", -6)]
    assert list(output.untrained) == ["referee"]


async def test_shared_tools_reach_each_runs_own_state(engine, tmp_path):
    args = {"id": "best-of-n", "n": 2, "taskset": {"judge": {"base_url": engine.url}}}
    looks = iter([call("book_look", word="on"), "Done.", "Done."])
    async with verifiers(engine, tmp_path, "lookup_v1", args=args) as play:
        output = await play(lambda body: next(looks))
    assert output.rewards == {"agent": 1, "agent#2": 0}
    assert (heard(output, "tool"), output.metrics["best/agent"]) == (["no"], 1)


async def test_a_judge_that_would_call_the_vendor_is_refused_at_start_up(engine, tmp_path):
    with pytest.raises(ConfigError, match=r"taskset\.judge would call its vendor's service"):
        async with verifiers(engine, tmp_path, "lookup_v1"):
            pass
