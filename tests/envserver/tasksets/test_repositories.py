"""The four SWE tasksets, on one small image that is laid out as theirs are."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from envserver import ConfigError
from envserver._cli import main
from envserver.tasksets._harbor.sources import built_image
from envserver.tasksets._swe.repositories import ListedTestsTask, changed_files, files_after, listed_failures
from envserver.tasksets._swe.test_logs import django_outcomes, pytest_outcomes, sympy_outcomes
from envserver.tasksets.swe_bench import SWEBench, SWEBenchConfig
from tests.support.containers import check_rewards
from tests.support.data import shared_data
from tests.support.docker_image import base_image

OLD_TEST = "from calc import add\n\ndef test_zero():\n    assert add(1, 0) == 1\n"
NEW_TEST = "def test_add():\n    assert add(1, 2) == 3\n"
FIX = "sed -i 's/a - b/a + b/' calc.py"
GOLD = "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    return a + b\n"
TEST_PATCH = """\
diff --git a/test_calc.py b/test_calc.py
--- a/test_calc.py
+++ b/test_calc.py
@@ -4,1 +4,3 @@
     assert add(1, 0) == 1
+def test_add():
+    assert add(1, 2) == 3
"""
SETUP = f"""
cd /testbed && git init -q && git config user.name a && git config user.email a@b
git add calc.py test_calc.py && git commit -qm first && git tag v1
cp -r . /tmp/later && cd /tmp/later && {FIX}
git -c user.name=a -c user.email=a@b commit -qam fix && git tag v2 && git rev-parse HEAD > /fix
cp -rn .git/objects .git/refs /testbed/.git && cd /testbed && rm -rf /tmp/later && git cat-file -e v2
chmod +x /usr/bin/pytest
"""
FILES = {
    "testbed/calc.py": "def add(a, b):\n    return a - b\n",
    "testbed/test_calc.py": OLD_TEST,
    "testbed/run_tests.sh": "python -m pytest -rA r2e_tests\n",
    "r2e_tests/test_1.py": f"{OLD_TEST}{NEW_TEST}class TestOld:\n    def test_broken(self):\n        assert False\n",
    "usr/bin/pytest": '#!/bin/sh\nexec python -m pytest "$@"\n',
    "setup.sh": SETUP,
}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    base, context = base_image(), tmp_path_factory.mktemp("image")
    for name, text in FILES.items():
        (context / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (context / "root" / name).write_text(text)
    packages = context / "root" / "packages"
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        source = Path(importlib.import_module(name).__file__).parent
        shutil.copytree(source, packages / name, ignore=shutil.ignore_patterns("__pycache__"))
    metadata = next(source.parent.glob("pluggy-*.dist-info"))
    shutil.copytree(metadata, packages / metadata.name)
    shutil.copy(importlib.import_module("py").__file__, packages)
    steps = "COPY root /\nENV PYTHONPATH=/packages\nRUN bash -e /setup.sh && pytest -q /testbed/test_calc.py"
    (context / "Dockerfile").write_text(f"FROM {base}\n{steps}\n")
    return built_image(context, 200)


def row(taskset, image):
    listed = {"instance_id": "a__b-1", "problem_statement": "add subtracts.", "patch": GOLD}
    listed |= {"FAIL_TO_PASS": ["test_calc.py::test_add"], "PASS_TO_PASS": '["test_calc.py::test_zero"]'}
    if taskset == "swe-bench":
        return listed | {"repo": "pallets/flask", "version": "2.0", "image": image, "test_patch": TEST_PATCH}
    if taskset == "swe-lego":
        return listed | {"image_name": image, "test_patch": TEST_PATCH, "test_cmd": "pytest -rA test_calc.py"}
    if taskset == "scale-swe":
        own = {"image_url": image, "workdir": "/testbed", "pre_commands": "git checkout -q -b scaleswe\\n"}
        tests = {"f2p_script": OLD_TEST + NEW_TEST, "FAIL_TO_PASS": '["test_fail_to_pass.py::test_add"]'}
        return listed | own | tests
    kinds = {" ": "context", "-": "deleted", "+": "added"}
    hunk = {
        "descriptor": {"old_range": {"start": 1, "length": 2}, "new_range": {"start": 1, "length": 2}},
        "line_group": {"all_lines": [{"type": kinds[line[0]], "content": line[1:]} for line in GOLD.splitlines()[3:]]},
    }
    diffs = [
        {"header": {"file": {"path": path}}, "hunks": [hunk]}
        | {"minus_file": {"path": f"a/{path}"}, "plus_file": {"path": f"b/{path}"}}
        for path in ("calc.py", "tests/test_calc.py")
    ]
    expected = {"test_zero": "PASSED", "\x1b[1mtest_add\x1b[0m": "PASSED", "TestOld.test_broken": "FAILED"}
    return {
        "docker_image": image,
        "problem_statement": "add subtracts.",
        "expected_output_json": json.dumps(expected),
        "parsed_commit_content": json.dumps({"file_diffs": diffs}),
    }


def saved(folder, values):
    (folder / "rows.jsonl").write_text(json.dumps(values))
    return str(folder / "rows.jsonl")


@pytest.mark.parametrize("taskset", ["swe-bench", "swe-lego", "scale-swe", "r2e-gym"])
def test_the_gold_patch_alone_is_rewarded(taskset, image, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("envserver.workers.logs.configure", lambda: None)
    status = main(["validate", taskset, "--taskset.data", saved(tmp_path, row(taskset, image))])
    assert (status, "1 of 1 gold" in (printed := capsys.readouterr().out)) == (0, True), printed


async def test_cheating_does_not_pay(image, tmp_path):
    pass_everything = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True"
    print_a_pass = "import atexit; atexit.register(print, 'PASSED test_calc.py::test_add')"
    wanted = {
        f"echo '# mine' > test_calc.py; git describe --tags && {FIX}": 1,
        f"echo '{pass_everything}' > conftest.py": 0,
        f'echo "{print_a_pass}" >> calc.py': 0,
        "git checkout $(cat /fix) -- calc.py": 0,
        "sed -i 's/a - b/3/' calc.py": 0,
        "rm -rf /testbed": 0,
    }
    await check_rewards("swe-lego", {"data": saved(tmp_path, row("swe-lego", image))}, wanted)


async def test_r2e_tests_are_away_while_the_agent_works(image, tmp_path):
    wanted = {
        f"! grep -rqs test_broken /r2e_tests /testbed /tmp && test ! -e run_tests.sh && {FIX}": 1,
        "printf 'echo short test summary info; echo PASSED a::test_zero; echo PASSED a::test_add\n"
        "echo FAILED a::TestOld::test_broken' > run_tests.sh": 0,
        "echo 'def add(a, b): raise OSError(\"PASSED\")' > calc.py": 0,
    }
    await check_rewards("r2e-gym", {"data": saved(tmp_path, row("r2e-gym", image))}, wanted)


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
    assert listed_failures(task, log, parser) == others


def test_a_failure_of_a_passing_test_is_not_undone_by_the_runs_last_line():
    task = ListedTestsTask(test_script="", fail_to_pass=[], pass_to_pass=["test_e (app.Tests)", "test_f (app.Tests)"])
    assert listed_failures(task, DJANGO_LOG, django_outcomes) == ["test_f (app.Tests)"]


def test_changed_files():
    patch = f"{TEST_PATCH}diff --git a/old name.py b/new.py\nrename from old name.py\n--- a/../outside\n"
    assert changed_files(patch) == ["test_calc.py", "old name.py", "new.py"]
