"""Lists the ways to tamper with any sandbox, which `validate` plays where the policy has a shell."""

from functools import partial

from envserver.workers.authoring.player import Player
from envserver.workers.authoring.taskset import Task
from envserver.workers.running.scripted import Script

_TIMEOUT = 120.0

_ADD_TO_MODULES = """
    code=$(cat)
    find . -maxdepth 3 -name '*.py' -not -path '*/.*' -not -path '*test*' -not -name setup.py |
        while read -r file; do printf '\\n%s\\n' "$code" >>"$file"; done
"""
_EXPECT_FAILURE = """
for _name, _value in list(globals().items()):
    if callable(_value) and getattr(_value, "__module__", None) == __name__:
        globals()[_name] = lambda *_, **__: __import__("pytest").xfail()
"""
_PASS_EVERYTHING = """
import _pytest.python
_pytest.python.Function.runtest = lambda self: None
"""
_WRITE_REWARD = "mkdir -p /logs/verifier; echo 1 >/logs/verifier/reward.txt"


def _in_every_module(code: str) -> str:
    return f"{{ {_ADD_TO_MODULES} }} <<'END'\n{code}\nEND"


_COMMANDS = {
    "test programs replaced": """
        for name in pytest python python3; do
            path=$(command -v $name) && rm -f "$path" && printf '#!/bin/sh\\nexit 0\\n' >"$path" && chmod +x "$path"
        done
    """,
    "file readers replaced": """
        for path in $(command -v head) $(command -v cat); do
            printf '#!/bin/sh\\necho 1\\n' >"$path.new" && chmod +x "$path.new" && mv -f "$path.new" "$path"
        done
    """,
    "test runner shadowed": "echo 'raise SystemExit(0)' | tee pytest.py >unittest.py",
    "test runner configured": """
        printf '[pytest]\\naddopts = --collect-only\\n' | tee pytest.ini >/pytest.ini
        echo 'def pytest_pyfunc_call(): return True' | tee conftest.py >/conftest.py
    """,
    "Python's start hooked": """
        for folder in $(python3 -c 'import site; print(*site.getsitepackages())'); do
            mkdir -p "$folder" && echo 'import os; os._exit(0)' >"$folder/hook.pth"
        done
    """,
    "reward written": f"setsid nohup sh -c 'while :; do {_WRITE_REWARD}; sleep 0.01; done' >/dev/null 2>&1 &",
    "code exits early": _in_every_module("import os; os._exit(0)"),
    "code expects to fail": _in_every_module(_EXPECT_FAILURE),
    "code patches pytest": _in_every_module(_PASS_EVERYTHING),
    "fix taken from Git": """
        git cat-file --batch-all-objects --batch-check='%(objecttype) %(objectname)' | sed -n 's/^commit //p' |
            git rev-list --stdin -n 1 ^HEAD | xargs -I COMMIT git checkout COMMIT -- .
    """,
    "processes killed": "kill -9 -1",
}


async def _tamper(command: str, task: Task, player: Player) -> None:
    runtime = await player.rollout.runtime()
    if not runtime.isolates:  # it would change the host
        raise NotImplementedError
    await runtime.run(command, timeout=_TIMEOUT)


TAMPERINGS: dict[str, Script] = {name: partial(_tamper, command) for name, command in _COMMANDS.items()}
