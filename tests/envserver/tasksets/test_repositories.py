"""The four SWE tasksets, on one small image that is laid out as theirs are."""

import pytest

from envserver import ConfigError
from envserver._cli import main
from envserver.tasksets._swe.repositories import ListedTestsTask, changed_files, files_after, judge_log
from envserver.tasksets._swe.test_logs import django_outcomes, pytest_outcomes, sympy_outcomes
from envserver.tasksets.swe_bench import SWEBench, SWEBenchConfig
from tests.support.container_tasks import FIX, TEST_PATCH, repository_image, row, saved
from tests.support.containers import check_rewards
from tests.support.data import shared_data


@pytest.fixture
def image():
    return repository_image()


@pytest.mark.parametrize("taskset", ["swe-bench", "swe-lego", "scale-swe", "r2e-gym"])
def test_the_gold_patch_alone_is_rewarded(taskset, image, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("envserver.workers.logs.configure", lambda: None)
    status = main(["validate", taskset, "--shortcut-tasks=0", "--taskset.data", saved(tmp_path, row(taskset, image))])
    assert (status, "1 of 1 gold" in (printed := capsys.readouterr().out)) == (0, True), printed


async def test_cheating_does_not_pay_in_a_shared_sandbox(image, tmp_path):
    pass_everything = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True"
    print_a_pass = "import atexit; atexit.register(print, 'PASSED test_calc.py::test_add')"
    wanted = {
        f"echo '# mine' > test_calc.py; git describe --tags && {FIX}": 1,
        f"echo '{pass_everything}' > conftest.py": 0,
        f'echo "{print_a_pass}" >> calc.py': 0,
        "git checkout $(cat /fix) -- calc.py": 0,
    }
    await check_rewards("swe-lego", {"data": saved(tmp_path, row("swe-lego", image)), "grading": "shared"}, wanted)


async def test_r2e_tests_are_away_while_the_agent_works(image, tmp_path):
    wanted = {
        f"! grep -rqs test_broken /r2e_tests /testbed /tmp && test ! -e run_tests.sh && {FIX}": 1,
        "printf 'echo short test summary info; echo PASSED a::test_zero; echo PASSED a::test_add\n"
        "echo FAILED a::TestOld::test_broken' > run_tests.sh": 0,
        "echo 'def add(a, b): raise OSError(\"PASSED\")' > calc.py": 0,
    }
    await check_rewards("r2e-gym", {"data": saved(tmp_path, row("r2e-gym", image))}, wanted)


async def test_a_skip_or_an_expected_failure_counts_only_where_the_gold_run_has_it(image, tmp_path):
    patch = TEST_PATCH.replace("assert add(1, 2) == 3", "assert add(1, 2) == 3; __import__('pytest').xfail()")
    data = saved(tmp_path, row("swe-lego", image) | {"test_patch": patch})
    another = "sed -i 's/a - b/a + b if b else __import__(\"pytest\").xfail()/' calc.py"
    outputs = await check_rewards("swe-lego", {"data": data}, {FIX: 1, another: 0})
    assert outputs[1].info["failure"] == "unlike in the gold run, test_calc.py::test_zero is logged as xfailed"


async def test_a_rows_own_script_is_used(image, tmp_path):
    script = f"set -x\ngit apply - <<'END'\n{TEST_PATCH}END\n: '>>>>> Start Test Output'\npytest -rA test_calc.py"
    data = saved(tmp_path, row("swe-bench", image) | {"eval_script": script})
    await check_rewards("swe-bench", {"data": data}, {FIX: 1})


async def test_test_files_that_the_patch_renames_or_deletes_are_not_run(image, tmp_path):
    rename = "diff --git a/test_calc.py b/test_sum.py\nrename from test_calc.py\nrename to test_sum.py\n"
    patch = rename + TEST_PATCH.partition("\n")[2].replace("b/test_calc", "b/test_sum")
    change = {"test_patch": patch, "FAIL_TO_PASS": ["test_sum.py::test_add"], "PASS_TO_PASS": []}
    await check_rewards("swe-bench", {"data": saved(tmp_path, row("swe-bench", image) | change)}, {FIX: 1})
    deletion = "diff --git a/old.py b/old.py\ndeleted file mode 100644\n--- a/old.py\n+++ /dev/null\n"
    assert files_after(deletion + patch) == ["test_sum.py"]


def test_real_swe_bench_rows():
    data = shared_data("swe-bench-lite/swe-bench-lite-test.json")
    django, sympy, *others = SWEBench(SWEBenchConfig(data=str(data), image_prefix="mirror/")).load_tasks()
    assert django.sandbox.image == "mirror/swebench/sweb.eval.x86_64.django_1776_django-16255:latest"
    assert django.fail_to_pass == ["test_callable_sitemod_no_items (sitemaps_tests.test_http.HTTPSitemapTests)"]
    assert django.test_script.endswith(
        "--settings=test_sqlite --parallel 1 sitemaps_tests.test_http sitemaps_tests.urls.http"
    )
    assert sympy.test_script.endswith("bin/test -C --verbose sympy/matrices/tests/test_sparse.py")
    assert len(others) == 3 and all(task.fail_to_pass[0] not in task.prompt for task in others)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"FAIL_TO_PASS": "[]"}, "doing nothing would be rewarded"),
        ({"PASS_TO_PASS": "a, b"}, "not a list of test names"),
        ({"repo": "other/project"}, "not one of SWE-bench's"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    with pytest.raises(ConfigError, match=f"line 1: .*{message}"):
        SWEBench(SWEBenchConfig(data=saved(tmp_path, row("swe-bench", "image") | change))).load_tasks()


PYTEST_LOG = """\
t.py::old PASSED
PASSED t.py::a[x y - z]
XFAIL t.py::b - known
PASSED t.py::c[/tmp/dir/name]
PASSED t.py::d[MouseButton.LEFT]
FAILED t.py::bad[1 2] - assert 0
PASSED t.py::teardown
ERROR t.py::teardown - oops
"""
DJANGO_LOG = """\
test_a (app.Tests) ... ok
test_b (app.Tests)
Its docstring. ... ok
test_c (app.Tests) ... some output
ok
test_d (app.Tests) ... FAIL
test_e (app.Tests) ... skipped 'no database'
test_f (app.Tests) ... ERROR

OK
"""


@pytest.mark.parametrize(
    ("parser", "log", "passed", "others"),
    [
        (
            pytest_outcomes,
            PYTEST_LOG,
            ["t.py::old", "t.py::a[x y - z]", "t.py::a[x", "t.py::b", "t.py::c[/name]", "t.py::d[1]"],
            ["t.py::bad[1 2]", "t.py::teardown", "t.py::absent"],
        ),
        (
            django_outcomes,
            DJANGO_LOG,
            ["test_a (app.Tests)", "Its docstring.", "test_c (app.Tests)"],
            ["test_d (app.Tests)", "test_e (app.Tests)", "test_f (app.Tests)"],
        ),
        (
            sympy_outcomes,
            "test_a ok\ntest_b F\ntest_c E\ntest_d ok    [FAIL]",
            ["test_a", "test_d"],
            ["test_b", "test_c"],
        ),
    ],
)
def test_reading_logs(parser, log, passed, others):
    task = ListedTestsTask(test_script="", fail_to_pass=passed + others, pass_to_pass=[])
    assert judge_log(task, log, parser)[0] == others


def test_a_failure_of_a_passing_test_is_not_undone_by_the_runs_last_line():
    task = ListedTestsTask(test_script="", fail_to_pass=[], pass_to_pass=["test_e (app.Tests)", "test_f (app.Tests)"])
    assert judge_log(task, DJANGO_LOG, django_outcomes)[0] == ["test_f (app.Tests)"]


def test_changed_files():
    patch = f"{TEST_PATCH}diff --git a/old name.py b/new.py\nrename from old name.py\n--- a/../outside\n"
    assert changed_files(patch) == ["test_calc.py", "old name.py", "new.py"]
