"""SWE-bench and its Lite and Verified subsets, on the images that its authors publish."""

import os
import shlex
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from envserver import Row, Runtime
from envserver.tasksets._containers.taskset import Verdict
from envserver.tasksets._containers.watching import Testimony
from envserver.tasksets._swe.repositories import (
    ACTIVATE,
    ListedTestsTask,
    RepositoryConfig,
    RepositoryTaskset,
    doubts_of_listed,
    files_after,
    judge_log,
    test_names,
)
from envserver.tasksets._swe.test_logs import django_outcomes, pytest_outcomes, sympy_outcomes

_WORKDIR = "/testbed"
_START, _END = ">>>>> Start Test Output", ">>>>> End Test Output"
_NOT_TESTS = (".json", ".png", ".csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_PARSERS = {"django/django": django_outcomes, "sympy/sympy": sympy_outcomes}
# For the two runners that are not pytest: a test that must fail, and what the runner says when it has finished.
_PLANTED = {
    "django/django": "class Test{0}(__import__('unittest').TestCase):\n    def test_{0}(self): self.assertEqual(1, 2)",
    "sympy/sympy": "def test_{0}(): assert 1 == 2",
}
_FINISHED = {"django/django": "\nRan ", "sympy/sympy": "tests finished: "}
_PYTEST_REPOSITORIES = (
    *("astropy/astropy", "marshmallow-code/marshmallow", "matplotlib/matplotlib", "mwaskom/seaborn", "pallets/flask"),
    *("psf/requests", "pvlib/pvlib-python", "pydata/xarray", "pydicom/pydicom", "pylint-dev/astroid"),
    *("pylint-dev/pylint", "pytest-dev/pytest", "pyvista/pyvista", "scikit-learn/scikit-learn", "sphinx-doc/sphinx"),
    "sqlfluff/sqlfluff",
)
_OFFLINE_INSTALL = "python -m pip install --no-deps --no-build-isolation"
_LOCALE = "export LANG=en_US.UTF-8 LC_ALL=en_US.UTF-8 LANGUAGE=en_US:en"


class SWEBenchTask(ListedTestsTask):
    repo: str
    script_applies_patch: bool
    planted: str = ""
    """The random part of the name of a test that is planted for one run."""


class SWEBenchConfig(RepositoryConfig):
    data: str = "SWE-bench/SWE-bench_Verified"
    """A Hugging Face data set id, or a file, with SWE-bench's columns."""
    split: list[str] = Field(["test"], min_length=1)
    """The hub data set's splits, joined in this order."""


class SWEBench(RepositoryTaskset[SWEBenchTask, SWEBenchConfig]):
    """Real issues of Python projects, scored on the tests that came with each fix."""

    columns = ("instance_id", "repo", "version", "problem_statement", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS")
    environment_hint = "Run `source /opt/miniconda3/bin/activate testbed` in each shell that needs its dependencies."

    def make_task(self, row: Row) -> SWEBenchTask:
        name, repo = row.text("instance_id"), row.text("repo")
        test_patch = row["test_patch"] or ""  # not `text`, which would strip a blank last line of context
        if repo not in (*_PARSERS, *_PYTEST_REPOSITORIES):
            raise ValueError(f"{repo} is not one of SWE-bench's Python repositories")
        image = row.get("image") or f"swebench/sweb.eval.x86_64.{name.lower().replace('__', '_1776_')}:latest"
        return SWEBenchTask(
            prompt=self.prompt(row, _WORKDIR),
            info={"instance_id": name, "repo": repo},
            sandbox=self.container(image, _WORKDIR),
            repo=repo,
            test_patch=test_patch,
            test_script=row.get("eval_script") or _script(repo, row.text("version"), test_patch),
            script_applies_patch=bool(row.get("eval_script")),
            gold_patch=row.get("patch") or "",
            fail_to_pass=test_names(row, "FAIL_TO_PASS"),
            pass_to_pass=test_names(row, "PASS_TO_PASS"),
        )

    async def run_tests(self, task: SWEBenchTask, runtime: Runtime, info: dict[str, Any]) -> Verdict:
        return await super().run_tests(_with_planted_test(task) if task.repo in _PLANTED else task, runtime, info)

    async def add_tests(self, task: SWEBenchTask, runtime: Runtime) -> None:
        if not task.script_applies_patch:
            await super().add_tests(task, runtime)

    def judge(self, task: SWEBenchTask, log: str, seen: Testimony) -> tuple[list[str], list[str]]:
        log, parser = log.partition(_START)[2].partition(_END)[0], _PARSERS.get(task.repo, pytest_outcomes)
        failures, doubts = judge_log(task, log, parser)
        if task.repo not in _PLANTED:
            return failures, doubts + doubts_of_listed(task, seen)
        planted = {outcome for name, outcome in parser(log.split("\n")) if f"test_{task.planted}" in name}
        doubts += ["a planted test did not fail"] * (planted != {"failed"})
        return failures, doubts + ["the runner did not finish"] * (_FINISHED[task.repo] not in log)


def _with_planted_test(task: SWEBenchTask) -> SWEBenchTask:
    """Have the script add a failing test to each test file, just before it runs them."""
    name = os.urandom(6).hex()
    files = [path for path in files_after(task.test_patch) if PurePosixPath(path).match("test*.py")]
    test = shlex.quote(f"\n\n{_PLANTED[task.repo].format(name)}")
    before, start, after = task.test_script.partition(_START)
    before, newline, line = before.rpartition("\n")
    plant = "".join(f"echo {test} >>{shlex.quote(path)}\n" for path in files)
    return task.model_copy(update={"planted": name, "test_script": f"{before}{newline}{plant}{line}{start}{after}"})


def _script(repo: str, version: str, test_patch: str) -> str:
    """Build the test script for a row that has none. Installing again rebuilds compiled code, with no network."""
    files = [path for path in files_after(test_patch) if not path.endswith(_NOT_TESTS)]
    before, install, run = "", f"{_OFFLINE_INSTALL} -e .", "pytest -rA"
    if repo == "django/django":
        files = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in files]
        run = "./tests/runtests.py --verbosity 2" + ("" if version == "1.9" else " --settings=test_sqlite --parallel 1")
        if version.startswith(("1.", "2.")):
            before, install = f"{_LOCALE} PYTHONIOENCODING=utf8", "python setup.py install"
        elif version.startswith("3."):
            before = f"sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen; {_LOCALE}"
    elif repo == "sympy/sympy":
        run = "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose"
    elif repo == "sphinx-doc/sphinx":
        run = "tox --current-env -epy39 -v --"
    elif repo == "astropy/astropy" and version.startswith(("0.", "1.")):
        run += " -vv -o console_output_style=classic --tb=no"
    elif repo == "scikit-learn/scikit-learn":
        install += " --no-use-pep517"
    elif repo == "psf/requests":
        install = f"{_OFFLINE_INSTALL} ."
    return "\n".join([ACTIVATE, before, install, f"echo '{_START}'", f"{run} {shlex.join(files)}"])
