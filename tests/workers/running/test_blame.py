"""A host's trouble leaves no reward, and a policy's own act cannot get rid of one."""

import asyncio
import os
import resource
import subprocess
import tempfile

import pytest

from envserver import Judge, Task, Taskset, TasksetConfig, Toolset, reward
from envserver.workers.errors import SandboxError
from tests.support import shell_task
from tests.support.conversations import chat_for, converse
from tests.support.engine import Fail, Say, StandIn
from tests.support.rollouts import rollout, worker
from tests.support.shell_engine import run_the_prompt


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def run_command(command, **settings):
    with StandIn(run_the_prompt) as engine:
        async with worker(shell_task.__file__, engine.url, **settings) as run:
            return (await run(task={"prompt": command}))[0]


async def test_a_disk_that_others_filled_is_the_hosts_fault_whatever_the_command_says(small_disk):
    (small_disk / "logs").write_bytes(bytes(8 << 20))
    output = await run_command("echo done > answer; cat answer; exit 0", floor_reward=0)
    assert (output.reward, output.error.type) == (None, "HostError")


@pytest.mark.parametrize("command", ["cat /dev/zero > big", "echo 'No space left on device' >&2; exit 1"])
async def test_a_policy_that_fills_the_disk_or_says_so_is_scored(small_disk, command):
    assert (await run_command(command)).reward == 0


class Plain(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="Hi")]

    @reward
    async def number(self, task, rollout):
        return int(rollout.reply)


def use_up_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Opener(Toolset):
    async def look(self) -> str:
        """Open a file."""
        use_up_descriptors()


class ToolOpens(Plain):
    toolsets = (Opener,)


class RewardOpens(Plain):
    def number(self, task, rollout):
        use_up_descriptors()


@pytest.mark.parametrize("taskset", [ToolOpens, RewardOpens])
async def test_a_worker_out_of_descriptors_is_the_hosts_fault(taskset):
    with StandIn(lambda body: Say("0", [("look", {})] * (len(body["messages"]) == 1))) as engine:
        output = await rollout(taskset, engine.url, floor_reward=0)
    assert (output.reward, output.error.type) == (None, "HostError")


async def lose_the_sandbox_in_a_task_group():
    async def lose():
        raise SandboxError("it is gone")

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(lose())


class Gatherer(Toolset):
    async def look(self) -> str:
        """Run commands together."""
        await lose_the_sandbox_in_a_task_group()


class ToolGathers(Plain):
    toolsets = (Gatherer,)


class RewardGathers(Plain):
    async def number(self, task, rollout):
        await lose_the_sandbox_in_a_task_group()


@pytest.mark.parametrize("taskset", [ToolGathers, RewardGathers])
async def test_a_fault_keeps_its_type_through_a_task_group(taskset):
    with StandIn(lambda body: Say("0", [("look", {})] * (len(body["messages"]) == 1))) as engine:
        output = await rollout(taskset, engine.url, floor_reward=0)
    assert (output.reward, output.error.type) == (None, "SandboxError")


class Judged(Plain):
    async def number(self, task, rollout):
        rollout.credit(5)
        return await Judge().score(rollout, "Right?", {"reply": rollout.reply})


def judge_says(answer):
    return lambda body: answer if body["messages"][0]["role"] == "system" else "prose"


@pytest.mark.parametrize(
    ("taskset", "script"),
    [(Plain, lambda body: "prose"), (Judged, judge_says("I decline.")), (Judged, judge_says(Fail(400)))],
    ids=["a reward raises", "no verdict", "the judge refuses the text"],
)
@pytest.mark.parametrize("floor", [None, -1.0])
async def test_a_late_fault_that_the_policy_may_have_caused_gets_the_floor(taskset, script, floor):
    with StandIn(script) as engine:
        output = await rollout(taskset, engine.url, floor_reward=floor)
    flagged, unused = (output.error, output.floored) if floor is None else (output.floored, output.error)
    assert (output.reward, flagged.type, unused) == (floor, "ScoringError", None)


@pytest.mark.parametrize(
    ("taskset", "script"),
    [(Plain, lambda body: Fail(400)), (Judged, judge_says(Fail(503)))],
    ids=["before any turn", "the judge is down"],
)
async def test_a_fault_that_cannot_be_the_policys_does_not(taskset, script):
    with StandIn(script) as engine:
        output = await rollout(taskset, engine.url, floor_reward=-1)
    assert (output.reward, output.floored) == (None, None)


async def test_a_reply_that_crashes_the_engine_when_it_is_read_back_is_scored():
    def script(body):
        return Fail(500) if any(message["content"] == "poison" for message in body["messages"]) else "poison"

    with StandIn(script) as engine:
        output = await converse(chat_for(2), engine)
    assert (output.reward, output.stop_condition) == (1.0, "unreadable_reply")
