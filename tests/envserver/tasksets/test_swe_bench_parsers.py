"""SWE-bench's verdicts here, against those of the `swebench` package, on seeded logs in each runner's format."""

import importlib
import random
import sys
import types

import pytest

from envserver.tasksets._swe.repositories import ListedTestsTask, judge_log
from envserver.tasksets._swe.test_logs import pytest_outcomes
from envserver.tasksets.swe_bench import _PARSERS, _PYTEST_REPOSITORIES
from tests.support.peers import swebench_package


@pytest.fixture(scope="module")
def theirs():
    """Their parsers and their grading, without the packages' __init__ files, which import Docker's and Modal's SDKs."""
    root = swebench_package()
    sys.path.append(str(root.parent))
    for name in ("swebench", "swebench.harness"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(root.joinpath(*name.split(".")[1:]))]
    yield [importlib.import_module(f"swebench.harness.{name}") for name in ("log_parsers.python", "grading")]
    sys.path.remove(str(root.parent))
    for name in [name for name in sys.modules if name.partition(".")[0] == "swebench"]:
        del sys.modules[name]


def pytest_log(draw, repo):
    parameters = ["", "[1]", "[a b]", "[/tmp/x/name]", "[MouseButton.LEFT]", "[a-b c-d]"]
    for number, parameter in enumerate(parameters):
        name, outcome = (
            f"a/test_b.py::T::test_{number}{parameter}",
            draw("PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL"),
        )
        if outcome == "XFAIL" and repo == "mwaskom/seaborn":  # their parser for it reads none
            continue
        yield "SKIPPED [1] a/test_b.py:3: why" if outcome == "SKIPPED" else f"{outcome} {name}"
        if outcome == "FAILED":
            yield "E   assert 0"
        if outcome == "PASSED" and draw(False, True):
            yield f"FAILED {name} - as it was torn down"


def django_log(draw, repo):
    failed = []
    for number in range(6):
        name = f"test_{number} (app.tests.T)"
        yield draw("", "Applying sites.0002_alter_domain_unique...test_no_migrations (m.T) ... ok\n")
        label = draw(name, f"{name}\nDocstring {number}.", f"{name}\nWith ... dots, {number}.")
        ending = draw("ok", " OK", "FAIL", "ERROR", "skipped 'why'", "expected failure", "output\nok", "x\nokay", None)
        yield f"{label} ... " if ending is None else f"{label} ... {ending}\n"  # None: a subTest failed
        failed += [name + " (i=1)" * (ending is None)] if ending in ("FAIL", "ERROR", None) else []
    yield "".join(f"\n{'=' * 70}\nFAIL: {name}\n" for name in failed) + "\nRan 6 tests in 1s\n"


def sympy_log(draw, repo):
    for file in "ab":
        yield f"sympy/tests/test_{file}.py[4]"
        yield from (f"test_{number} {draw('ok', 'F', 'E', 'f', 'Slow w')}" for number in range(4))


@pytest.mark.parametrize("repo", [*_PARSERS, *_PYTEST_REPOSITORIES])
def test_verdicts_agree(repo, theirs):
    parsers, grading = theirs
    parse = parsers.MAP_REPO_TO_PARSER_PY[repo]
    make, separator = {"django/django": (django_log, ""), "sympy/sympy": (sympy_log, "\n")}.get(
        repo, (pytest_log, "\n")
    )
    gold = separator.join(make(lambda first, *_: first, repo))
    names = list(parse(gold, None))  # the data set's lists were made by their parser, from the gold run
    verdicts = set()
    for seed in range(200):
        rng = random.Random(seed)
        log = separator.join(make(lambda *ways, rng=rng: rng.choice(ways) if rng.random() < 0.5 else ways[0], repo))
        statuses = parse(log, None)
        for name in names + [name for name in statuses if statuses[name] == "PASSED"]:
            task = ListedTestsTask(test_script="", fail_to_pass=[name], pass_to_pass=[name])
            failures = judge_log(task, log, _PARSERS.get(repo, pytest_outcomes))[0]
            wanted = 2 - grading.test_passed(name, statuses) - grading.test_maintained(name, statuses)
            assert len(failures) == wanted, (name, log)
            verdicts.add(wanted)
    assert verdicts >= {0, 2}
