"""Runs one published environment through `envserver eval`, against a scripted model."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import clean_environment
from tests.support.engine import Say, StandIn

Script = Sequence[Any]
"""Replies, which repeat: a text, or a tool's name and arguments."""
TASKS = 2
_EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True)
class Case:
    taskset: str
    name: str
    flags: Sequence[object]
    scripts: Sequence[Script] = ()
    """A right one and a wrong one, for the first task. With none, the model calls one tool and then guesses."""
    own_loop: Callable[["Case"], list[Any]] | None = None
    """Returns each script's reward under the environment's own project."""


def enter_loopback_namespace() -> None:
    """Run this program again with no route out, since a published environment may try to download or report."""
    if os.environ.get("LOOPBACK_ONLY") != "1":
        shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvpe("unshare", ["unshare", "--net", *as_root, *shell], os.environ | {"LOOPBACK_ONLY": "1"})


def reply(script: Script, body: dict[str, Any]) -> Say:
    said = script[sum(message["role"] == "assistant" for message in body["messages"]) % len(script)]
    said = said(body) if callable(said) else said
    return Say(said) if isinstance(said, str) else Say(tool_calls=[said])


def _guess(body: dict[str, Any]) -> Say:
    if not body.get("tools") or body["messages"][-1]["role"] == "tool":
        return Say(r"The answer is \boxed{1}")
    tool = body["tools"][0]["function"]
    fields = tool.get("parameters", {}).get("properties", {})
    return Say(
        tool_calls=[(tool["name"], {name: _EXAMPLES.get(str(f.get("type")), "a") for name, f in fields.items()})]
    )


def run_peer(*argv: object, **env: str) -> Any:
    """Run a program of a peer's, and return its last line as JSON."""
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [*map(str, argv)], env=clean_environment(Path(home)) | env, cwd=home, capture_output=True, text=True
        )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def evaluate(case: Case, **env: str) -> list[dict[str, Any]]:
    def model(body: dict[str, Any]) -> Say:
        return reply(case.scripts[body.get("seed", 0) % 2], body) if case.scripts else _guess(body)

    with StandIn(model) as engine, tempfile.TemporaryDirectory() as home:
        flags = [
            "-n",
            TASKS,
            "-r",
            2,
            "--workers",
            1,
            "--inference.client=chat",
            "--sampling.seed",
            0,
            "--inference-url",
            engine.url,
            "-o",
            "run",
        ]
        argv = [sys.executable, "-m", "envserver", "eval", case.taskset, *map(str, [*flags, *case.flags])]
        done = subprocess.run(argv, env=clean_environment(Path(home)) | env, cwd=home, capture_output=True, text=True)
        if not (results := Path(home, "run", "results.jsonl")).exists():
            raise RuntimeError(" ".join(done.stderr.split())[-600:])
        outputs = map(json.loads, results.read_text().splitlines())
        return sorted(outputs, key=lambda output: (output["example_id"], output["rollout_id"]))


def _row(case: Case, env: dict[str, str]) -> tuple[bool, list[object]]:
    try:
        outputs = evaluate(case, **env)
        theirs = case.own_loop(case) if case.own_loop else None
    except RuntimeError as error:
        return False, [case.taskset, case.name, 0, "", "", error]
    scored = [output for output in outputs if output.get("reward") is not None]
    crashed = sum(bool(output["metrics"].get("crashed")) for output in scored)
    ours = [_rounded(output.get("rewards") or output.get("reward")) for output in outputs[:2]]
    errors = [output["errors"][-1]["message"][:300] for output in outputs if output.get("errors")]
    is_good = bool(outputs) and not errors and not crashed and (theirs is None or ours == _rounded(theirs))
    note = errors[0] if errors else f"{crashed} crashed" if crashed else ""
    return is_good, [case.taskset, case.name, f"{len(scored)} of {len(outputs)}", ours, _rounded(theirs) or "", note]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return _rounded(value["policy"]) if "policy" in value else {name: _rounded(x) for name, x in value.items()}
    return [*map(_rounded, value)] if isinstance(value, list) else value and round(value, 6)


def print_table(cases: Sequence[Case], jobs: int, **env: str) -> bool:
    """Print a row for each case, and return whether all were scored, with their own loop's rewards if it was run."""
    print("| taskset | environment | scored | rewards | in its own loop | fault |\n|---|---|---|---|---|---|")
    good = 0
    with ThreadPoolExecutor(jobs) as pool:
        for is_good, cells in pool.map(lambda case: _row(case, env), cases):
            good += is_good
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\n{good} of {len(cases)} ran unchanged.")
    return good == len(cases)
