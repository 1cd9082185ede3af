"""Runs a task's tests with the witness plugin in any pytest that they start, and reads what it reports."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from envserver import Runtime
from envserver.tasksets._containers import witness
from envserver.tasksets._containers.commands import must_run

_SOURCE = Path(witness.__file__).read_bytes()
# An entry point is passed over by a pytest that cannot see it, where `-p` or PYTEST_PLUGINS would be an error.
_WATCHED = rf"""
set -e -o pipefail
folder=/tmp/$1
mkdir -p "$folder/$1-1.dist-info"
cat >"$folder/$1.py"
printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1\n' "$1" >"$folder/$1-1.dist-info/METADATA"
printf '[pytest11]\n%s = %s\n' "$1" "$1" >"$folder/$1-1.dist-info/entry_points.txt"
{{
    export PYTHONPATH=$folder${{PYTHONPATH:+:$PYTHONPATH}} {witness.PIPE}=/proc/$BASHPID/fd/1
    bash -c "$2" >&2
    true
}} | cat
"""
_OUTCOMES = {
    "failed": "failed",
    "skipped": "was skipped",
    "xfailed": "was expected to fail",
    "omitted": "did not run",
    "forced": "was made to pass",
}


@dataclass(frozen=True)
class Testimony:
    """What the pytest plugin in `witness.py` reported of one run of the tests."""

    saw_pytest: bool
    doubts: list[str]
    """What is wrong with the run as a whole."""
    tests_run: int
    not_passed: list[tuple[str, str]]
    """Each test or file that did not pass, and in words, what it did."""


async def run_watched(
    runtime: Runtime, what: str, script: str, timeout: float, env: Mapping[str, str] | None = None
) -> Testimony:
    """Run a bash script, which must send its own output to a file. Raise CommandFailed if it fails or times out."""
    said = await must_run(runtime, what, _WATCHED, [f"w{os.urandom(6).hex()}", script], _SOURCE, env, timeout)
    lines = [line.partition(" ")[::2] for line in said.split("\n") if line]
    words = [word for word, _ in lines]
    problems = {
        "pytest did not finish": words.count("started") != words.count("finished"),
        "a planted test did not fail": "rigged" in words,
        "the record of the tests is cut or garbled": not {*words} <= {*_OUTCOMES, "started", "finished", "rigged"},
    }
    return Testimony(
        saw_pytest="started" in words,
        doubts=[problem for problem, holds in problems.items() if holds],
        tests_run=sum(int(rest[:9]) for word, rest in lines if word == "finished" and rest.isdecimal()),
        not_passed=[(name, _OUTCOMES[word]) for word, name in lines if word in _OUTCOMES],
    )
