"""Text environments with reset and step, and through them the step loop and the child process."""

import asyncio
import contextlib
import json
import random
import subprocess

import psutil
import pytest

from envserver import ConfigError
from tests.docs.manual import example
from tests.envserver.published.scripts import SAMPLES, heard, player, until
from tests.support import peers
from tests.support.engine import Fail
from tests.support.rollouts import worker

GUESS, OBEDIENT = (f"{SAMPLES / 'games.py'}:{name}" for name in ("Guess", "Obedient"))


@contextlib.asynccontextmanager
async def gym(engine, settings=None, **options):
    async with worker("gym", engine.url, options, **settings or {}) as run:
        yield player(engine, run)


@pytest.fixture
async def obedient(engine, tmp_path):
    async with gym(engine, env=OBEDIENT, args={"folder": str(tmp_path)}, max_steps=3) as play:
        yield play


def process_of(output):
    return int(output.prompt[0]["content"].split()[0])


async def test_step_rewards_are_credit_on_one_exact_branch(engine):
    secret = random.Random(7).randint(1, 10)
    async with gym(engine, env=GUESS, seed=5, system_prompt="Be brief.") as play:
        output = await play("0", "11", str(secret), example_id=2)
    assert heard(output, "system") == ["Be brief."]
    assert heard(output, "user") == ["Guess my number, from 1 to 10.", "Higher.", "Lower."]
    assert [turn.credit for turn in output.trajectory] == [-0.125, -0.125, 1]
    assert (output.reward, output.metrics["finished"], output.stop_condition) == (0.75, 1, "completed")
    [branch] = output.branches
    assert list(branch.token_ids) == engine.calls[-1].prompt_ids + engine.calls[-1].token_ids


async def test_a_crash_or_a_limit_is_scored_as_unfinished(engine):
    async with gym(engine, {"limits": {"max_turns": 2}}, env=GUESS, unfinished_reward=-1) as play:
        crashed, stopped = await play("0", "five"), await play("0")
    assert (crashed.reward, crashed.stop_condition, crashed.metrics["crashed"]) == (-1.125, "environment_crash", 1)
    assert crashed.info["crash"].startswith("ValueError: invalid literal")
    assert (stopped.reward, stopped.stop_condition) == (-1.25, "max_turns")


async def test_episodes_side_by_side_draw_the_same_numbers_from_one_seed(obedient):
    *same, other = await asyncio.gather(*(obedient("a", "b", "end", example_id=seed) for seed in (1, 1, 1, 2)))
    assert len({tuple(heard(output, "user")[1:]) for output in same}) == 1
    assert heard(other, "user")[1:] != heard(same[0], "user")[1:]
    assert other.prompt[0]["content"].endswith("\nYour move.")


async def test_truncation_is_reported(obedient):
    cut, endless = await obedient("cut"), await obedient("go on")
    assert (cut.reward, cut.is_truncated, cut.metrics["finished"]) == (0.5, True, 1)
    assert (endless.reward, endless.is_truncated, endless.stop_condition) == (1.5, True, "max_steps")


async def test_a_fault_has_no_reward_and_the_next_rollout_runs(obedient):
    for replies, task, kind, words in [
        (["die"], None, "ToolServerError", "process died"),
        (["disk"], None, "TasksetError", "no space left"),
        (["shape"], None, "TasksetError", "step must return"),
        (["nan"], None, "TasksetError", "finite"),
        (["end"], {"reset": {"fail": True}}, "TasksetError", "asked to"),
        (["a", Fail(403)], None, "InferenceError", "scripted"),
    ]:
        output = await obedient(*replies, task=task)
        assert (output.reward, output.error.type) == (None, kind)
        assert words in output.error.message
    assert (await obedient("end")).reward == 0.5


async def test_an_environment_is_closed_and_its_process_used_again(obedient, tmp_path):
    outputs = [await obedient("end"), await obedient("a", Fail(403)), await obedient("end")]
    assert len(set(map(process_of, outputs))) == 1
    assert (tmp_path / "closed").read_text() == "xxxx"  # one is from the check at start-up


async def test_a_blocked_step_holds_up_no_other_rollout(obedient, tmp_path):
    waiting = asyncio.create_task(obedient("wait"))
    await until((tmp_path / "waiting").exists)
    assert (await obedient("end")).reward == 0.5
    (tmp_path / "go").touch()
    assert (await waiting).reward == 0.5


async def test_a_step_that_never_ends_is_scored_and_killed(engine, tmp_path):
    async with gym(engine, env=OBEDIENT, args={"folder": str(tmp_path)}, step_timeout=2) as play:
        output = await play("a", "spin")
        assert (output.reward, output.info["crash"]) == (0.5, "the step did not finish in 2 s")
        await until(lambda: not psutil.pid_exists(process_of(output)))


async def test_the_child_is_started_again_if_it_dies(obedient):
    fork = psutil.Process(process_of(await obedient("end")))
    child = fork.parent()
    child.kill()
    await until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    await obedient("die")
    assert (await obedient("end")).reward == 0.5


async def test_another_harness_is_refused(engine):
    async with gym(engine, {"harness": {"name": "default"}}, env=GUESS) as play:
        assert "leave --harness unset" in (await play("1", task={"prompt": "Hello."})).error.message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": str(SAMPLES / "games.py")}, "Guess, Obedient"),
        ({"env": "missing.py"}, "no Python file"),
        ({"env": GUESS, "args": {"size": 3}}, "takes no arguments"),
        ({"env": "fractions:Fraction"}, "has no reset method"),
        ({"env": "game:Sudoku-v0-easy"}, "pip install gem-llm"),
        ({"env": GUESS, "venv": "nowhere"}, "there is no Python at"),
    ],
)
async def test_what_cannot_work_is_refused_at_start_up(engine, options, words):
    with pytest.raises(ConfigError, match=words):
        async with gym(engine, **options):
            pass


async def test_one_of_gems_games_gives_the_rewards_of_its_own_loop(engine):
    name, moves = "game:GuessTheNumber-v0-easy", [rf"\boxed{{{guess}}}" for guess in (1, 1, 99, 9)]
    script = f"import gem; env = gem.make({name!r}); env.reset(seed=4); print([env.step(m)[1] for m in {moves!r}])"
    theirs = json.loads(subprocess.run([peers.games_python(), "-c", script], capture_output=True, check=True).stdout)
    async with gym(engine, env=name, venv=peers.games_python()) as play:
        output = await play(*moves, example_id=4)
    assert [turn.credit or 0 for turn in output.trajectory] == theirs
    assert 0 < theirs[-1] < 1  # it depends on how near the last guess was


async def test_the_manuals_example_is_played(engine, tmp_path):
    (file := tmp_path / "guess.py").write_text(example("published-environments.md", "class Guess"))
    async with gym(engine, env=str(file)) as play:
        output = await play(*map(str, range(1, 11)))
    assert (output.reward, len(output.trajectory)) == (1, random.Random(0).randint(1, 10))
