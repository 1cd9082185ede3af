"""SWE-bench and its Lite and Verified subsets, on the images that its authors publish."""

import shlex

from pydantic import Field

from envserver import Rollout, Row
from envserver.tasksets._swe.repositories import (
    ACTIVATE,
    ListedTestsTask,
    RepositoryConfig,
    RepositoryTaskset,
    files_after,
    listed_failures,
    test_names,
)
from envserver.tasksets._swe.test_logs import django_outcomes, pytest_outcomes, sympy_outcomes

_WORKDIR = "/testbed"
_START = ">>>>> Start Test Output"
_NOT_TESTS = (".json", ".png", ".csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_PARSERS = {"django/django": django_outcomes, "sympy/sympy": sympy_outcomes}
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

    async def add_tests(self, task: SWEBenchTask, rollout: Rollout) -> None:
        if not task.script_applies_patch:
            await super().add_tests(task, rollout)

    def failures(self, task: SWEBenchTask, log: str) -> list[str]:
        return listed_failures(task, log.partition(_START)[2], _PARSERS.get(task.repo, pytest_outcomes))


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
