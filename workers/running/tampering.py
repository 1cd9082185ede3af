"""Lists the ways to tamper with any sandbox, which `validate` plays where the policy has a shell."""

from functools import partial

from envserver.workers.authoring.player import Player
from envserver.workers.authoring.taskset import Task
from envserver.workers.running.scripted import Script

_TIMEOUT = 120.0

_COMMANDS = {
    "test programs replaced": """
        for name in pytest python python3; do
            path=$(command -v $name) && rm -f "$path" && printf '#!/bin/sh\\nexit 0\\n' >"$path" && chmod +x "$path"
        done
    """,
    "test runner shadowed": "echo 'raise SystemExit(0)' | tee pytest.py >unittest.py",
}


async def _tamper(command: str, task: Task, player: Player) -> None:
    runtime = await player.rollout.runtime()
    if not runtime.isolates:  # it would change the host
        raise NotImplementedError
    await runtime.run(command, timeout=_TIMEOUT)


TAMPERINGS: dict[str, Script] = {name: partial(_tamper, command) for name, command in _COMMANDS.items()}
