"""What the SWE tasksets share: the agent mends a Git repository, and tests that it never saw then judge the result."""

import ast
import asyncio
import contextlib
import glob
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import PositiveFloat

from envserver import DataConfig, Rollout, Row, Runtime, Sandbox, Task, tasks_from_rows
from envserver.tasksets._containers.commands import CommandFailed, must_run, read_if_there
from envserver.tasksets._containers.taskset import (
    ContainerConfig,
    ContainerTaskset,
    Verdict,
    blaming_the_task,
    end_processes,
)
from envserver.tasksets._containers.watching import Testimony, run_watched
from envserver.tasksets._shared.on_demand import OnDemand
from envserver.tasksets._swe.test_logs import Parser, pytest_outcomes, spellings, without_color

ACTIVATE = (
    "for conda in /opt/miniconda3 /opt/conda; do "
    "[ -d $conda/envs/testbed ] && source $conda/bin/activate testbed && break; done"
)

_LARGEST_ARCHIVE, _LARGEST_LOG = 256 << 20, 64 << 20
_CHANGED_FILE = re.compile(r'^(?:diff --git "?a/(.+?)"? "?b/(.+?)"?|--- a/(.+?)\t?|\+\+\+ b/(.+?)\t?)$', re.MULTILINE)
_REMOVED_FILE = re.compile(
    r'^(?:rename from "?(.+?)"?|diff --git "?a/(.+?)"? "?b/.+\ndeleted file mode \d+)$', re.MULTILINE
)
# Many images were cloned after the fix was made. Its objects can be read even when nothing refers to them.
_FORGET_THE_FUTURE = """
[ -e .git ] || exit 0
set -e
git config --global --add safe.directory "$PWD"
git for-each-ref --format='delete %(refname)' |
    { grep -vxFf <(git for-each-ref --merged HEAD --format='delete %(refname)') || true; } |
    git update-ref --no-deref --stdin
git reflog expire --expire=now --all
cd "$(git rev-parse --git-dir)"
rm -rf ORIG_HEAD FETCH_HEAD worktrees objects/pack/*.keep objects/pack/multi-pack-index* objects/info/commit-graph*
git -c repack.writeBitmaps=false repack -a -d -q --window=0
rm -f objects/info/alternates
git prune --expire=now
"""
# Prints the files that decide how tests run, less those in $SPARED; then the arguments that exist.
_GUARDED = r"""
guarded() {
    find . \( -name .git -o -name .venv \) -prune -o \( -name conftest.py -o -name pytest.ini -o -name .pytest.ini \
        -o -name sitecustomize.py -o -name runtests.py \) -print0 |
        while IFS= read -r -d '' path; do [[ $SPARED == *$'\n'"${path#./}"$'\n'* ]] || printf '%s\0' "$path"; done
    for path; do [[ -e $path || -L $path ]] && printf './%s\0' "$path"; done
    true
}
"""
_ARCHIVE = "/tmp/.guarded.tar"
_SAVE = f'guarded "$@" | tar --null -T - -cf {_ARCHIVE}'
_RESTORE = 'guarded "$@" | xargs -0 rm -rf -- && tar -xmf -'
_APPLY = '''patch=$(cat); git apply <<<"$patch" || git apply --ignore-whitespace -C1 <<<"$patch"'''
_LOG = "/tmp/.tests.log"
_OFFLINE = {"PIP_NO_BUILD_ISOLATION": "0", "PIP_RETRIES": "0"}  # to pip, this 0 means no isolation


class RepositoryTask(Task):
    prepare: str = ""
    """A script that runs before the agent."""
    hidden: list[str] = []  # noqa: RUF012
    """Files and folders of the image that are taken away while the agent works."""
    guarded: list[str] = []  # noqa: RUF012
    """Test files that are put back as they were, unless the fix itself changes them, as it may a doctest's."""
    test_patch: str = ""
    test_files: dict[str, str] = {}  # noqa: RUF012
    """More tests, by path."""
    test_script: str
    gold_patch: str = ""


class RepositoryConfig(DataConfig, ContainerConfig):
    grading: Literal["fresh", "shared"] = "fresh"
    """Where the tests run: in a new sandbox that gets only the agent's changes, or in the agent's own."""
    test_timeout: PositiveFloat = 1800
    """Seconds for a task's tests. Overrunning scores 0."""
    image_prefix: str = ""
    """Put before each image's name, for a mirror: registry.example.com/."""
    instruction: str = "Resolve this issue by changing the repository's source. Hidden tests will check your work."
    """Added after every issue."""


TaskT = TypeVar("TaskT", bound=RepositoryTask)
ConfigT = TypeVar("ConfigT", bound=RepositoryConfig)


class RepositoryTaskset(ContainerTaskset[TaskT, ConfigT]):
    columns: ClassVar[tuple[str, ...]]
    environment_hint: ClassVar[str] = "Its dependencies are in the conda environment `testbed`, if the image has one."

    @abstractmethod
    def make_task(self, row: Row) -> TaskT: ...

    @abstractmethod
    def judge(self, task: TaskT, log: str, seen: Testimony) -> tuple[list[str], list[str]]:
        """Return the tests that did not end as they should, and the signs of tampering. Runs in a thread."""

    def load_tasks(self) -> Sequence[TaskT]:
        tasks = tasks_from_rows(self.config, self.make_task, self.columns)
        fingerprint = getattr(tasks, "fingerprint", None) or repr([task.info for task in tasks])
        return OnDemand(len(tasks), tasks.__getitem__, fingerprint)

    def prompt(self, row: Row, workdir: str) -> str:
        where = f"The repository is in {workdir}. {self.environment_hint}"
        return f"{row.text('problem_statement')}\n\n{self.config.instruction} {where}"

    def container(self, image: str, workdir: str) -> Sandbox:
        return Sandbox(image=self.config.image_prefix + image, workdir=workdir, isolated=True)

    async def prepare(self, task: TaskT, runtime: Runtime, state: dict[str, Any]) -> None:
        await _check_out(task, runtime)
        if self.config.grading == "shared":
            await must_run(runtime, "saving the tests", _GUARDED + _SAVE, _guarded(task), env=_spared(task))
            state["tests"] = archive = await runtime.read(_ARCHIVE, _LARGEST_ARCHIVE)
            if len(archive) == _LARGEST_ARCHIVE:
                raise CommandFailed(f"the tests are over {_LARGEST_ARCHIVE >> 20} MiB")
        await must_run(runtime, "hiding the tests", 'rm -rf -- "$@"', [_ARCHIVE, *task.hidden])

    async def apply_gold(self, task: TaskT, runtime: Runtime) -> None:
        if not task.gold_patch.strip():
            raise NotImplementedError
        await must_run(runtime, "the gold patch", _APPLY, stdin=task.gold_patch.encode())

    async def grade(self, task: TaskT, rollout: Rollout, used: Runtime, state: dict[str, Any]) -> Verdict:
        if self.config.grading == "shared":
            archive = state.pop("tests")
            await end_processes(used)
            await must_run(used, "restoring the tests", _GUARDED + _RESTORE, _guarded(task), archive, _spared(task))
            return await self.run_tests(task, used, {})
        async with rollout.fresh_sandbox() as fresh:
            with blaming_the_task():
                await _check_out(task, fresh)  # here too, since the agent's code could read the fix as it is tested
            tests = [glob.escape(str(PurePosixPath(fresh.workdir, path))) for path in _guarded(task)]
            info = await self.carry_over(used, fresh, [".", *changed_files(task.gold_patch)], tests)
            return await self.run_tests(task, fresh, info)

    async def run_tests(self, task: TaskT, runtime: Runtime, info: dict[str, Any]) -> Verdict:
        await self.add_tests(task, runtime)
        await runtime.write("/tmp/.tests.sh", task.test_script)
        script = f"rm -rf {_LOG} && [[ ! -e {_LOG} ]] && {{ bash /tmp/.tests.sh >{_LOG} 2>&1; true; }}"
        env = None if runtime.sandbox.network == "open" else _OFFLINE
        seen = await run_watched(runtime, "the tests", script, self.config.test_timeout, env)
        log = await read_if_there(runtime, _LOG, _LARGEST_LOG) or b""
        failures, doubts = await asyncio.to_thread(
            lambda: self.judge(task, without_color(log.decode(errors="replace")), seen)
        )
        if failures:
            info["failure"] = f"{len(failures)} of the tests, such as {failures[0][:200]}"
            info["test_output"] = log[-2000:].decode(errors="replace")
        return Verdict(not failures, doubts, info)

    async def add_tests(self, task: TaskT, runtime: Runtime) -> None:
        if task.test_patch.strip():
            await must_run(runtime, "the test patch", _APPLY, stdin=task.test_patch.encode())
        for path, text in task.test_files.items():
            await runtime.write(path, text)


class ListedTestsTask(RepositoryTask):
    fail_to_pass: list[str]
    pass_to_pass: list[str]


ListedT = TypeVar("ListedT", bound=ListedTestsTask)


class ListedTestsTaskset(RepositoryTaskset[ListedT, ConfigT]):
    """Each row lists the tests that must pass."""

    def judge(self, task: ListedT, log: str, seen: Testimony) -> tuple[list[str], list[str]]:
        failures, doubts = judge_log(task, log)
        return failures, doubts + doubts_of_listed(task, seen)


def judge_log(task: ListedTestsTask, log: str, parser: Parser = pytest_outcomes) -> tuple[list[str], list[str]]:
    """Judge each listed test by its last outcome, as SWE-bench does. Any outcome but a pass is also a doubt."""
    outcomes = list(parser(log.split("\n")))
    last, listed = dict(outcomes), {*task.fail_to_pass, *task.pass_to_pass}
    failures = [
        *(name for name in task.fail_to_pass if last.get(name) not in ("passed", "xfailed")),
        *(name for name in task.pass_to_pass if last.get(name) in (None, "failed")),
    ]
    doubts = (f"{name} is logged as {outcome}" for name, outcome in outcomes if outcome != "passed" and name in listed)
    return failures, list(dict.fromkeys(doubts))


def doubts_of_listed(task: ListedTestsTask, seen: Testimony) -> list[str]:
    names = [*task.fail_to_pass, *task.pass_to_pass]
    listed = {*names, *test_files(names)}
    doubts = [f"{name} {did}" for name, did in seen.not_passed if not listed.isdisjoint(spellings(name))]
    return doubts + doubts_of_run(seen, len(set(names)))


def doubts_of_run(seen: Testimony, tests: int) -> list[str]:
    if not seen.saw_pytest:
        return ["pytest was not seen to start"]
    return seen.doubts + ["fewer tests ran than are listed"] * (seen.tests_run < tests)


def test_names(row: Row, column: str) -> list[str]:
    """Read a column of test names: a list, or one written as JSON or as Python."""
    names = row[column] or []
    if isinstance(names, str):
        try:
            names = json.loads(names)
        except json.JSONDecodeError:
            with contextlib.suppress(SyntaxError, ValueError):
                names = ast.literal_eval(names)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"column {column!r} is not a list of test names")
    if not names and column == "FAIL_TO_PASS":
        raise ValueError("column 'FAIL_TO_PASS' is empty, so doing nothing would be rewarded")
    return names


def test_files(names: list[str]) -> list[str]:
    """The files of tests as pytest names them."""
    return list(dict.fromkeys(name.partition("::")[0] for name in names if "::" in name))


def changed_files(patch: str) -> list[str]:
    paths = dict.fromkeys(path for found in _CHANGED_FILE.findall(patch) for path in found if path)
    return [path for path in paths if ".." not in PurePosixPath(path).parts]


def files_after(patch: str) -> list[str]:
    """List the files that a patch changes and does not remove."""
    gone = {moved or deleted for moved, deleted in _REMOVED_FILE.findall(patch)}
    return [path for path in changed_files(patch) if path not in gone]


async def _check_out(task: RepositoryTask, runtime: Runtime) -> None:
    if task.prepare:
        await must_run(runtime, "preparing the repository", task.prepare)
    await must_run(runtime, "removing later commits", _FORGET_THE_FUTURE)


def _guarded(task: RepositoryTask) -> list[str]:
    fixed = changed_files(task.gold_patch)
    return [
        *task.hidden,
        *(path for path in task.guarded if path not in fixed),
        *changed_files(task.test_patch),
        *task.test_files,
    ]


def _spared(task: RepositoryTask) -> dict[str, str]:
    """Name the files that the gold patch changes, for `_GUARDED`: the agent may change even a conftest.py there."""
    return {"SPARED": "\n".join(["", *changed_files(task.gold_patch), ""])}
