"""Tasksets that the end-to-end tests serve. A task's `act` says how its scoring misbehaves."""

import asyncio
import ctypes
import math
import os
import time
import weakref
from pathlib import Path

from envserver import Task, Taskset, TasksetConfig, group_reward, reward

hoard = []
watched = weakref.WeakValueDictionary()


class EchoTask(Task):
    act: str = ""


class EchoConfig(TasksetConfig):
    size: int = 1000
    prefix: str = "say"
    fail: str = ""


def misbehave(act):
    if act == "spin":
        while True:
            pass
    if act == "exit":
        os._exit(0)
    if act == "hold the GIL":
        ctypes.PyDLL(None).sleep(5)
    return math.nan if act == "nan" else 0.0


class Echo(Taskset[EchoTask, EchoConfig]):
    def load_tasks(self):
        if self.config.fail == "raise":
            raise RuntimeError("the data is gone")
        misbehave(self.config.fail)
        prefix = os.environ.get("ECHO_PREFIX", self.config.prefix)
        prefix = str(os.getpid()) if prefix == "pid" else prefix
        return [EchoTask(prompt=f"{prefix} {number}", answer=number) for number in range(self.config.size)]

    async def setup(self, task, rollout):
        rollout.info["pid"] = os.getpid()
        rollout.state["odd"] = {"when": Path("/tmp"), "set": {2, 1}, "huge": 10**30}
        if task.act == "be watched":
            watched[rollout.id] = rollout
        rollout.info["watched"] = len(watched)
        if task.act == "sandbox":
            runtime = await rollout.runtime()
            await runtime.background(["sleep", "600"])
        if task.act == "cancel itself":
            asyncio.current_task().cancel()
        if task.act == "odd info":
            rollout.info = [1]
        if task.act == "leak":
            hoard.append(b"x" * 300_000_000)

    @reward
    async def echoed(self, task, rollout):
        await asyncio.sleep(0)
        return (rollout.reply == task.prompt) + misbehave(task.act.removeprefix("on the loop: ") * ("loop" in task.act))


class Graded(Echo):
    @reward(timeout=3)
    def plain(self, task, rollout):
        if task.act == "sleep":
            time.sleep(600)
        return misbehave(task.act)


class Ranked(Echo):
    @group_reward(weight=10)
    async def size_of_group(self, task, rollouts):
        return [len(rollouts)] * len(rollouts)


class Writes(Echo):
    async def finalize(self, task, rollout):
        await (await rollout.runtime()).run(["touch", "note"])
