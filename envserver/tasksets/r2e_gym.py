"""Serves R2E-Gym. Its images hold their own tests, so those are taken out while the agent works."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from envserver import Row
from envserver.tasksets._containers.watching import Testimony
from envserver.tasksets._swe.repositories import RepositoryConfig, RepositoryTask, RepositoryTaskset, doubts_of_run
from envserver.tasksets._swe.test_logs import without_color

_WORKDIR = "/testbed"
_SUMMARY = "short test summary info"
_STATUS = re.compile("(PASSED|FAILED|ERROR) ")
_LAST_LINE = re.compile(r"=+ \d+ [a-z].* =+")
_SIGNS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}
_PREPARE = """
set -e
rm -f {syn_issue,expected_test_output,execution_result,parsed_commit,modified_files,modified_entities}.json
[ ! -e /r2e_tests ] || { rm -rf r2e_tests; mv /r2e_tests .; }
find r2e_tests -name '*.pyc' -delete
"""


class R2EGymTask(RepositoryTask):
    expected: dict[str, str]
    """Each test's status once the issue is resolved. Some fail even then."""


class R2EGymConfig(RepositoryConfig):
    data: str = "R2E-Gym/R2E-Gym-Subset"
    """A Hugging Face data set id, or a file, with R2E-Gym's columns."""


class R2EGym(RepositoryTaskset[R2EGymTask, R2EGymConfig]):
    """Tasks made from commits of Python projects. Every test must end as it did after the real commit."""

    columns = ("docker_image", "problem_statement", "expected_output_json")
    environment_hint = "Its Python, with its dependencies, is .venv/bin/python."

    def make_task(self, row: Row) -> R2EGymTask:
        expected = json.loads(row.text("expected_output_json"))
        if not isinstance(expected, dict) or not expected:
            raise ValueError("column 'expected_output_json' names no test")
        commit = json.loads(row.get("parsed_commit_content") or "{}")
        return R2EGymTask(
            prompt=self.prompt(row, _WORKDIR),
            info={name: row[name] for name in ("repo_name", "commit_hash") if name in row},
            sandbox=self.container(row.text("docker_image"), _WORKDIR),
            prepare=_PREPARE,
            hidden=["r2e_tests", "run_tests.sh"],
            test_script=f'PATH="{_WORKDIR}/.venv/bin:$HOME/.local/bin:$PATH" bash run_tests.sh',
            gold_patch="".join(f"{line}\n" for diff in commit.get("file_diffs", ()) for line in _source_patch(diff)),
            expected={without_color(name).partition(" - ")[0]: status for name, status in expected.items()},
        )

    def judge(self, task: R2EGymTask, log: str, seen: Testimony) -> tuple[list[str], list[str]]:
        found = _statuses(log)
        failures = [name for name in task.expected | found if found.get(name) != task.expected.get(name)]
        doubts = [f"{test} {did}" for test, did in seen.not_passed if task.expected.get(_name(test)) == "PASSED"]
        return failures, doubts + doubts_of_run(seen, len(task.expected))


def _statuses(log: str) -> dict[str, str]:
    """Read each test's status from pytest's summary. A later line cannot undo a failure."""
    found: dict[str, str] = {}
    for line in log.partition(_SUMMARY)[2].splitlines()[1:]:
        if _LAST_LINE.fullmatch(line):  # what follows was printed at exit
            break
        if (status := _STATUS.match(line)) and (status[1] != "PASSED" or _name(line) not in found):
            found[_name(line)] = status[1]
    return found


def _name(test: str) -> str:
    """Return R2E-Gym's name for a test, which is Class.test."""
    return ".".join(test.split("::")[1:]).partition(" - ")[0]


def _source_patch(diff: dict[str, Any]) -> Iterator[str]:
    """Return the lines of one file's patch, or none if the file is a test or is not Python."""
    path = PurePosixPath(diff["header"]["file"]["path"])
    is_test = path.name.startswith("test_") or path.name.endswith("_test.py")
    is_among_tests = any(part.lower() in ("test", "tests") for part in path.parts)
    if is_test or is_among_tests or path.suffix != ".py" or not diff["hunks"]:
        return
    yield f"--- {diff['minus_file']['path']}"
    yield f"+++ {diff['plus_file']['path']}"
    for hunk in diff["hunks"]:
        yield f"@@ -{_span(hunk['descriptor']['old_range'])} +{_span(hunk['descriptor']['new_range'])} @@"
        yield from (_SIGNS[line["type"]] + line["content"] for line in hunk["line_group"]["all_lines"])


def _span(lines: dict[str, Any]) -> str:
    return f"{lines['start']},{1 if lines.get('length') is None else lines['length']}"
