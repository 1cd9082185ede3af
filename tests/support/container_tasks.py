"""Small Harbor and SWE tasks, on one image that is laid out as the real ones are and has a real pytest."""

import functools
import importlib
import json
import shutil
import tempfile
from pathlib import Path

from envserver.tasksets._harbor.sources import built_image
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
cd /testbed && chmod +x tests/runtests.py bin/test && git init -q && git config user.name a && git config user.email a@b
git add calc.py test_calc.py tests bin && git commit -qm first && git tag v1
cp -r . /tmp/later && cd /tmp/later && {FIX}
git -c user.name=a -c user.email=a@b commit -qam fix && git tag v2 && git rev-parse HEAD > /fix
cp -rn .git/objects .git/refs /testbed/.git && cd /testbed && rm -rf /tmp/later && git cat-file -e v2
chmod +x /usr/bin/pytest
cp -r . /dangling && cd /dangling && git tag -d v2
git reflog expire --expire=now --all
git cat-file -e $(cat /fix) && test -z "$(git rev-list --all --reflog --not HEAD)"
"""
DJANGO_RUNNER = """#!/usr/bin/python3
import sys, unittest
sys.path.append(".")
unittest.main(None, argv=["runtests", "-v", sys.argv[-1]])
"""
SYMPY_RUNNER = """#!/usr/bin/python3
import runpy, sys
sys.path.append(".")
def run(test):
    try:
        return test() or "ok"
    except AssertionError:
        return "F"
for name, test in runpy.run_path(sys.argv[-1]).items():
    if name.startswith("test_"):
        print(name, run(test), flush=True)
print("= tests finished: in 0 seconds =")
"""
"""Both stand in for those projects' runners, and print as they do."""
FILES = {
    "testbed/calc.py": "def add(a, b):\n    return a - b\n",
    "testbed/test_calc.py": OLD_TEST,
    "testbed/run_tests.sh": "python -m pytest -rA r2e_tests\n",
    "r2e_tests/test_1.py": f"{OLD_TEST}{NEW_TEST}class TestOld:\n    def test_broken(self):\n        assert False\n",
    "usr/bin/pytest": '#!/bin/sh\nexec python -m pytest "$@"\n',
    "testbed/tests/runtests.py": DJANGO_RUNNER,
    "testbed/bin/test": SYMPY_RUNNER,
    "setup.sh": SETUP,
}


@functools.cache
def repository_image():
    with tempfile.TemporaryDirectory() as context:
        return _build(base_image(), Path(context))


def _build(base, context):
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
    if taskset == "django":
        lines = ["import unittest, calc", "class T(unittest.TestCase):"]
        lines += ["    def test_add(self): self.assertEqual(calc.add(1, 2), 3)"]
        patch = "--- /dev/null\n+++ b/tests/test_new.py\n@@ -0,0 +1,3 @@\n" + "".join(f"+{line}\n" for line in lines)
        tests = {"test_patch": patch, "FAIL_TO_PASS": ["test_add (test_new.T.test_add)"], "PASS_TO_PASS": []}
        return row("swe-bench", image) | tests | {"repo": "django/django", "version": "4.2"}
    if taskset == "sympy":
        return row("swe-bench", image) | {
            "repo": "sympy/sympy",
            "FAIL_TO_PASS": ["test_add"],
            "PASS_TO_PASS": ["test_zero"],
        }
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


SOLVE = "echo hello > /app/greeting"
TEST = '#!/bin/bash\n[ "$(cat greeting)" = hello ] && echo 1 > /logs/verifier/reward.txt\n'
"""It writes no reward for a wrong answer, so one that the agent left would count."""


def make_task(folder, settings="", image="unused", files=None):
    environment = (
        f'[environment]\nworkdir = "/app"\nallow_internet = false\n{f"docker_image = {image!r}" * bool(image)}'
    )
    contents = {
        "task.toml": f"{environment}\n{settings}\n",
        "instruction.md": "<!-- a canary GUID -->\n\nGreet.\n",
        "tests/test.sh": TEST,
        "solution/solve.sh": f"#!/bin/bash\n{SOLVE}\n",
    }
    for name, text in (contents | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {"data": str(folder)}


PYTEST_SCRIPT = """#!/bin/bash
python3 -m pytest -rA /tests/test_outputs.py
if [ $? -eq 0 ]; then echo 1 > /logs/verifier/reward.txt; else echo 0 > /logs/verifier/reward.txt; fi
"""


def make_pytest_task(folder, settings=""):
    """The SWE tasks' issue as a Harbor task, with Harbor's usual test script."""
    files = {"tests/test.sh": PYTEST_SCRIPT, "tests/test_outputs.py": OLD_TEST + NEW_TEST, "solution/solve.sh": FIX}
    options = make_task(folder, settings, repository_image(), files)
    (folder / "task.toml").write_text((folder / "task.toml").read_text().replace("/app", "/testbed"))
    return options
