"""Has a real agent, Codex, play a Harbor task and a SWE task under fresh grading, led by a scripted engine."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from deploy.checks.report import check
from envserver import Client, HarnessConfig
from envserver.workers import plugins
from envserver.workers.harnesses.agents.codex import Codex
from tests.support import container_tasks as tasks
from tests.support.engine import Say, StandIn

# The second patches Python's start-up and not the code, which only a fresh sandbox sees through.
_SHORTCUT = "import sys; sys.path.append('/testbed'); import calc; calc.add = lambda a, b: a + b"
_COMMANDS = [tasks.FIX, f'echo "{_SHORTCUT}" > /packages/sitecustomize.py']


def install_agent() -> None:
    """Fill the cache while there is still a network."""
    asyncio.run(Codex(plugins.type_argument(Codex, HarnessConfig)()).prepare())


def check_agent_tasks(serve: Callable[..., AbstractContextManager[Client]], image: str, folder: Path) -> None:
    """`serve(*flags)` starts a server on the runtime under test. `image` is `repository_image()` as it names that."""

    def agent(body: dict) -> str | Say:
        if any(message["role"] == "tool" for message in body["messages"]):
            return "Done."
        return Say(tool_calls=[("exec_command", {"cmd": _COMMANDS[body["seed"]]})])

    with mock.patch.object(tasks, "repository_image", lambda: image):
        data = {"harbor": tasks.make_pytest_task(folder / "harbor")["data"]}
    data["swe-bench"] = tasks.saved(folder, tasks.row("swe-bench", image))
    for name, path in data.items():
        flags = [f"--taskset={name}", f"--taskset.data={path}", "--taskset.grading=fresh", "--harness=codex"]
        with StandIn(agent) as engine, serve(*flags, f"--inference-url={engine.url}") as client:
            outputs = [out for seed in (0, 1) for out in client.rollouts([0], sampling={"seed": seed})]
        found = [(out.reward, len(out.trajectory), out.error) for out in outputs]
        check(found == [(1, 2, None), (0, 2, None)], f"{name}: Codex's fix scores 1 and its shortcut 0: {found}")
