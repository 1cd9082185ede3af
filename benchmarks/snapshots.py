"""Add up how long sandboxes live for each rollout of a task with a slow set-up step, with snapshots and without."""

import argparse
import asyncio
import time
from unittest import mock

from envserver import Sandbox, Task, Taskset, reward
from envserver.workers.runtimes.reaper import RuntimeKind
from tests.support.docker_image import base_image
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker

GROUP, SET_UP_SECONDS = 8, 10


class Built(Taskset):
    harness, sandbox = "bash", Sandbox(isolated=True)

    def load_tasks(self):
        return [Task(prompt="Sign the log.")]

    async def setup_sandbox(self, task, runtime):
        await runtime.run(f"sleep {SET_UP_SECONDS}; head -c 20m /dev/urandom > built; echo set-up > log")

    @reward
    async def sees_only_its_own_writes(self, task, rollout):
        return float(await (await rollout.runtime()).read("log") == b"set-up\nrollout\n")


async def sandbox_seconds(runtime: dict[str, object]) -> float:
    """Return the seconds from each sandbox's start to the end of its removal, added up, for each rollout."""
    cls, seconds = RuntimeKind.find(str(runtime["name"]), {}).cls, 0.0
    start, stop = cls.start, cls.stop

    async def timed_start(self):
        nonlocal seconds
        seconds -= time.perf_counter()
        await start(self)

    async def timed_stop(self):
        nonlocal seconds
        await stop(self)
        seconds += time.perf_counter()

    sign = Say(tool_calls=[("bash", {"command": "echo rollout >> log"})])
    with StandIn(lambda body: "Done." if body["messages"][-1]["role"] == "tool" else sign) as engine:
        async with worker(Built, engine.url, runtime=runtime) as run:
            with mock.patch.multiple(cls, start=timed_start, stop=timed_stop):
                outputs = await run(n=GROUP)
    assert [output.reward for output in outputs] == [1] * GROUP, outputs[0].error
    return seconds / GROUP


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.snapshots", description=__doc__)
    parser.add_argument("--runtimes", nargs="+", default=["sandbox", "docker"], help="apptainer also needs --image")
    parser.add_argument("--image", help="by default, the tests' small Docker image")
    flags = parser.parse_args()
    for name in flags.runtimes:
        runtime = {"name": name, "most_warm": 0}  # a warm sandbox that nobody takes has no rollout to count under
        runtime |= {} if name == "sandbox" else {"image": flags.image or base_image()}
        without, with_them = (asyncio.run(sandbox_seconds(runtime | more)) for more in ({"snapshot_space": 0}, {}))
        print(
            f"{name}: {without:.1f} s without, {with_them:.1f} s with snapshots, {without / with_them:.1f} times less"
        )


if __name__ == "__main__":
    main()
