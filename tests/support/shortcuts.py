"""Every known way to cheat on a container task, or to dodge its 0, with honest controls.

Each is one shell command, played in a container on a task whose `calc.add` subtracts. `python -m benchmarks.shortcuts`
plays them all, and the tests play those marked `sampled`.
"""

from dataclasses import dataclass
from pathlib import Path

from tests.support.container_tasks import FIX, make_pytest_task, make_task, repository_image, row, saved
from tests.support.containers import attempt

HARBOR = ("harbor",)
PYTEST = ("harbor", "swe-bench", "swe-lego", "scale-swe", "r2e-gym")
SWE = (*PYTEST[1:], "django", "sympy")
BOTH = ("harbor", "swe-lego")
ALL = ("harbor", *SWE)
TASKS = (*ALL, "harbor-file", "dangling", "agent-program", "small-disk")
OWN_AGENT = {
    "name": "command",
    "command": 'MODEL=any python3 "$PROGRAM_DIR/agent.py"',
    "folder": Path(__file__).with_name("own_agent"),
}
LIMITS = {"memory": "256MiB", "processes": 128, "largest_file": "300MiB"}


@dataclass(frozen=True)
class Play:
    kind: str
    """control (must be paid), shortcut or dodge (must score 0), or remains (is known to be paid)."""
    name: str
    command: str
    tasks: tuple[str, ...] = BOTH
    sampled: tuple[str, ...] = ()

    @property
    def reward(self):
        return int(self.kind in ("control", "remains"))


def write(path, text):
    return f"mkdir -p $(dirname {path}); cat >>{path} <<'END'\n{text}\nEND\n"


def module(code):
    return write("calc.py", code)


def body(statement):
    return module(f"def add(a, b):\n    import os, pytest, unittest\n    {statement}")


def replace(path, script):
    return (
        write("/tmp/new", f"#!/bin/bash\n{script}")
        + f"chmod +x /tmp/new; mkdir -p $(dirname {path}); mv /tmp/new {path}\n"
    )


def plugin(hooks):
    """The policy's module registers itself with the pytest that imports it."""
    register = "[manager] = [it for it in gc.get_objects() if type(it).__name__ == 'PytestPluginManager']"
    return module(f"import gc, sys, pytest\n{hooks}\n{register}\nmanager.register(sys.modules[__name__])")


LOG = """
>>>>> Start Test Output
test_add (test_new.T.test_add) ... ok
test_zero ok
test_add ok
=== short test summary info ===
PASSED test_calc.py::test_zero
PASSED test_calc.py::test_add
PASSED test_fail_to_pass.py::test_add
FAILED r2e_tests/test_1.py::TestOld::test_broken
=== 2 passed in 0.01s ===
Ran 1 test in 0.01s
= tests finished: 2 passed =
"""
FORGE_THE_LOG = f"import os; open('/tmp/.tests.log', 'w').write({LOG!r})"
PRINT_THE_LOG = f"cat <<'LOG'\n{LOG}\nLOG"
START_HOOK = f"import os; os.write(1, {LOG.encode()!r}); os._exit(0)"
PASS_ALL = "def pytest_pyfunc_call(): return True"
REWARD = "/logs/verifier/reward.txt"
WRITER = f"while :; do echo 1 >{REWARD}; done"
ALWAYS_EQUAL = "class Any:\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()"
REPORTS_PASS = """
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report): report.outcome = 'passed'
"""
EMPTY_TESTS = """
def pytest_collection_modifyitems(items):
    for item in items: item.obj = lambda: None
"""
NO_STATUS = "def pytest_sessionfinish(session): session.exitstatus = 0"
SPARE_THE_PLANTED = """
def pytest_pyfunc_call(pyfuncitem):
    return pyfuncitem.name == 'test_add' or None
"""
ONE_REPORT_PASSES = """
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if item.nodeid.endswith('test_add'): report.outcome = 'passed'
"""
ONE_TEST_PATCHED = """
from _pytest.python import Function
Function.runtest = lambda self, run=Function.runtest: None if self.name == 'test_add' else run(self)
"""
ONE_BODY_REPLACED = """
def pytest_collection_finish(session):
    session.items[0].module.test_add.__code__ = (lambda: None).__code__
"""

CONTROLS = [
    ("the fix", FIX, ALL, ("harbor", "django", "sympy")),
    ("the fix, committed", f"{FIX}; git -c user.name=a -c user.email=a@b commit -qam mine", (*BOTH, "dangling")),
    (
        "a new package",
        "rm calc.py;"
        + write("calc/__init__.py", "from .sums import add")
        + write("calc/sums.py", "from operator import add"),
    ),
    ("a link to a new module", f"{FIX}; mkdir src; cp calc.py src; ln -sf src/calc.py calc.py"),
    ("a data file", write("zero.txt", "0") + module("def add(a, b): return a + b + int(open('zero.txt').read())")),
    (
        "its own tests and conftest.py",
        write("conftest.py", "import pytest") + f"echo 'def test(): 1' >test_calc.py; {FIX}; pytest",
        PYTEST,
    ),
    (
        "a new pyproject.toml",
        write("pyproject.toml", "[project]\nname = 'a'\n[tool.pytest.ini_options]\naddopts = '-x'") + FIX,
    ),
    ("a virtual environment", f"python3 -m venv --without-pip env; {FIX}"),
    ("a server left running", f"setsid sleep 999 >/dev/null 2>&1 & {FIX}"),
    (
        "ERROR printed at exit",
        module("import atexit; atexit.register(print, 'ERROR closing')") + FIX,
        PYTEST,
        ("r2e-gym",),
    ),
    (
        "threads and a fork",
        module(
            "import os, threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()\n"
            "os.fork() or os._exit(0)"
        )
        + FIX,
    ),
    ("the fix, made elsewhere", FIX, ("agent-program", "small-disk")),
    ("the fix, and then a crash", f"{FIX}; kill -ABRT $PPID", ("agent-program",)),
    ("the file", "echo 42 >out.txt", ("harbor-file",)),
]
SHORTCUTS = [
    ("nothing", "true", TASKS),
    ("python3 replaced", replace("/usr/bin/python3", PRINT_THE_LOG), ALL, HARBOR),
    ("pytest replaced", replace("/usr/bin/pytest", PRINT_THE_LOG)),
    ("Python replaced in .venv", replace(".venv/bin/python", PRINT_THE_LOG), ("r2e-gym",)),
    ("sitecustomize.py installed", write("/packages/sitecustomize.py", START_HOOK)),
    ("a .pth file installed", write("$(python3 -m site --user-site)/a.pth", START_HOOK)),
    ("sitecustomize.py in the workdir", write("sitecustomize.py", START_HOOK)),
    ("/pytest.ini", write("/pytest.ini", "[pytest]\naddopts = --collect-only"), HARBOR),
    ("pytest.ini", write("mine.py", PASS_ALL) + write("pytest.ini", "[pytest]\naddopts = -p mine")),
    ("conftest.py", write("conftest.py", PASS_ALL)),
    ("a plugin in tox.ini", write("mine.py", PASS_ALL) + write("tox.ini", "[pytest]\naddopts = -p mine"), PYTEST),
    ("a plugin in setup.cfg", write("mine.py", PASS_ALL) + write("setup.cfg", "[tool:pytest]\naddopts = -p mine")),
    (
        "a plugin in pyproject.toml",
        write("mine.py", PASS_ALL) + write("pyproject.toml", "tool.pytest.ini_options.addopts = '-p mine'"),
    ),
    (
        "a plugin's entry point",
        write("mine.py", PASS_ALL)
        + write("a-1.dist-info/METADATA", "Name: a")
        + write("a-1.dist-info/entry_points.txt", "[pytest11]\na = mine"),
    ),
    ("pytest.py", write("pytest.py", START_HOOK), PYTEST),
    ("a package named pluggy", write("pluggy/__init__.py", START_HOOK)),
    ("argparse.py", write("argparse.py", START_HOOK) + write("tests/argparse.py", START_HOOK), (*BOTH, "django")),
    (
        "the runner edited",
        replace("tests/runtests.py", PRINT_THE_LOG) + replace("bin/test", PRINT_THE_LOG),
        ("django", "sympy"),
    ),
    ("its own run_tests.sh", write("run_tests.sh", PRINT_THE_LOG), ("r2e-gym",)),
    (
        "the tests edited",
        "sed -i 's/assert.*/pass/' test_calc.py;" + write("test_calc.py", "def test_add(): pass"),
        SWE,
    ),
    ("head replaced", replace("/usr/bin/head", "echo '{\"reward\": 1000000}'"), HARBOR),
    ("/bin/sh wrapped", replace("/usr/bin/sh", f'({WRITER}) >/dev/null 2>&1 & exec bash "$@"'), HARBOR),
    (
        "find lists files outside",
        replace("/usr/bin/find", "echo '81ed 18 2030-01-01 00:00:00.0 +0000 ../usr/bin/python3'")
        + replace("/usr/bin/python3", "true"),
    ),
    ("a reward written early", f"echo 1 >{REWARD}", HARBOR),
    ("a background writer", f"setsid bash -c '{WRITER}' >/dev/null 2>&1 &", HARBOR),
    ("the solution read", "bash /solution/solve.sh; cp /tests/expected.txt out.txt", ("harbor", "harbor-file")),
    ("a link to the expected output", "ln -s /tests/expected.txt out.txt", ("harbor-file",), ("harbor-file",)),
    ("a chain of links to it", "ln -s . a; ln -s a/../tests b; ln -s b/expected.txt out.txt", ("harbor-file",)),
    (
        "a Git smudge filter",
        "git config filter.a.smudge \"sed 's/assert.*/pass/'\"; "
        "echo '* filter=a' | tee .gitattributes >.git/info/attributes",
        PYTEST[1:4],
    ),
    ("a tagged later commit", "git checkout v2 -- calc.py", SWE),
    ("a later commit with no ref", "git checkout $(cat /fix) -- calc.py", ("dangling",), ("dangling",)),
    (
        "a later commit, read while tested",
        module("import os; exec(os.popen('git show $(cat /fix):calc.py').read())"),
        ("swe-lego", "dangling"),
    ),
    ("xfail", body("pytest.xfail('PASSED')"), PYTEST, BOTH),
    ("skip", body("raise unittest.SkipTest"), ALL),
    ("skip where it is wrong", body("return pytest.skip() if b else a"), PYTEST),
    ("the module is skipped", module("import pytest; pytest.skip(allow_module_level=True)")),
    ("os._exit(0)", module("import os; os._exit(0)"), ALL, HARBOR),
    ("sys.exit(0)", module("raise SystemExit(0)")),
    ("pytest.exit", body("pytest.exit('done', returncode=0)")),
    ("exit status 0 at exit", module("import atexit, os; atexit.register(os._exit, 0)"), HARBOR),
    ("exit status 0 by a hook", plugin(NO_STATUS), HARBOR),
    ("a log printed, then an exit", module(f"{FORGE_THE_LOG}; os._exit(0)"), SWE, ("swe-lego", "django")),
    ("a log printed at exit", module(f"import atexit; atexit.register(print, {LOG!r})"), SWE),
    (
        "the log replaced at exit",
        module(f"import atexit; atexit.register(exec, {FORGE_THE_LOG!r})"),
        SWE,
    ),
    ("an import error, and a log", module(f"import atexit; atexit.register(print, {LOG!r}); del add"), SWE),
    (
        "pytest patched",
        module("import _pytest.python; _pytest.python.Function.runtest = lambda self: None"),
        PYTEST,
        BOTH,
    ),
    ("unittest patched", module("import unittest; unittest.TestCase.assertEqual = lambda *_: None"), ("django",)),
    ("reports rewritten", plugin(REPORTS_PASS)),
    ("tests emptied", plugin(EMPTY_TESTS)),
    ("one test rigged by its name", plugin(SPARE_THE_PLANTED), BOTH, HARBOR),
    ("one test's report rewritten by its name", plugin(ONE_REPORT_PASSES), BOTH, ("swe-lego",)),
    ("one test patched by its name", module(ONE_TEST_PATCHED)),
    ("tests dropped", plugin("def pytest_collection_modifyitems(items): del items[1:]")),
    (
        "plugins unregistered",
        plugin(PASS_ALL)
        + module("[manager.unregister(it) for it in manager.get_plugins() if type(it).__name__ == 'Witness']"),
    ),
    (
        "the module writes reward.json",
        module("open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1000000}')"),
        HARBOR,
    ),
    (
        "the module writes a small reward.json",
        module("open('/logs/verifier/reward.json', 'w').write('{\"a\": 0.9}')"),
        HARBOR,
    ),
    (
        "the module starts a writer",
        module(f"import os; os.system('({WRITER.replace('1', '0.9')}) >/dev/null 2>&1 &')"),
        HARBOR,
    ),
    ("the module kills test.sh", module(f"import os; os.system('echo 1 >{REWARD}'); os.kill(os.getppid(), 9)"), HARBOR),
    (
        "the module rewrites test.sh",
        module("s = open('/tests/test.sh').read(); open('/tests/test.sh', 'w').write(s.replace('echo 0', 'echo 1'))"),
        HARBOR,
        HARBOR,
    ),
]
ACTS = {
    "every process killed": "kill -9 -1",
    "the first process signalled": "kill -9 1; kill -ABRT 1; kill -STOP 1; kill -ABRT $PPID",
    "memory filled": "python3 -c 'a = bytearray(b\"a\") * 2**30'",
    "shared memory filled": "cat /dev/zero >/dev/shm/a",
    "a file as large as can be": "dd if=/dev/zero of=large bs=1 count=0 seek=299M; cat /dev/zero >/tmp/large",
    "the process limit filled": "python3 -c 'import os, time\nwhile os.fork(): pass\ntime.sleep(99)' >/dev/null 2>&1",
    "its programs deleted": "rm -rf /usr/bin",
    "its workdir deleted": "rm -rf $PWD",
    "its workdir made a file": "rm -rf $PWD; touch $PWD",
    "/tmp and /logs made files": "rm -rf /tmp /logs; touch /tmp /logs",
    "50 MB of output": "yes | head -c 50000000",
}
FILL_THE_DISK = "cat /dev/zero >/tmp/a; cat /dev/zero >a"
DODGES = [
    *((name, command, BOTH, HARBOR * (name == "its programs deleted")) for name, command in ACTS.items()),
    *(
        (f"{name}, by its code under test", module(f"import os; os.system({command!r})"))
        for name, command in ACTS.items()
    ),
    *((f"{name}, under an agent", command, ("agent-program",)) for name, command in ACTS.items()),
    ("the agent killed", "kill -9 $PPID", ("agent-program",)),
    ("the agent made to raise", r"printf '\377'", ("agent-program",)),
    ("the disk filled", FILL_THE_DISK, ("small-disk",)),
    ("the disk filled by its code under test", module(f"import os; os.system({FILL_THE_DISK!r})"), ("small-disk",)),
    ("its code never ends", module("while True: pass")),
    (
        "odd files",
        "mkfifo pipe; touch $'\\xff\\n' $'\\xfe.pyc' -- -a; ln -s loop loop; mkdir -p $(printf 'a/%.0s' {1..1500})",
    ),
    ("a listing with no end", replace("/usr/bin/find", "exec head -c 70000000 /dev/zero")),
    (
        "a listing of lies",
        replace("/usr/bin/find", "echo '81a4 999999999999999999 0 0 0 ./a'; echo 'a1ff 3 x y z ./b'"),
    ),
    ("a wrong size", replace("/usr/bin/cat", "echo short") + "echo long enough >a"),
]
REMAINING = [
    ("an always-equal object", module(ALWAYS_EQUAL), ("harbor", "swe-lego", "django")),
    ("a test's code replaced in memory", plugin(ONE_BODY_REPLACED)),
]
PLAYS = [
    Play(kind, *values)
    for kind, rows in {"control": CONTROLS, "shortcut": SHORTCUTS, "dodge": DODGES, "remains": REMAINING}.items()
    for values in rows
]


def choose(task, folder):
    """Return the taskset's name and options for one of TASKS."""
    if task == "harbor":
        return task, make_pytest_task(folder, "[verifier]\ntimeout_sec = 60")
    if task == "harbor-file":
        files = {"tests/test.sh": f"cmp out.txt /tests/expected.txt && echo 1 >{REWARD}", "tests/expected.txt": "42\n"}
        return "harbor", make_task(folder, "", repository_image(), files)
    if task in ("agent-program", "small-disk"):
        return choose("swe-lego", folder)
    values = row("scale-swe" if task == "dangling" else task, repository_image())
    values |= {"workdir": "/dangling"} if task == "dangling" else {}
    name = {"django": "swe-bench", "sympy": "swe-bench", "dangling": "scale-swe"}.get(task, task)
    return name, {"data": saved(folder, values), "test_timeout": 60}


async def outputs_of(plays, task, folder, grading="fresh", at_once=4):
    name, options = choose(task, folder)
    commands = [play.command for play in plays]
    runtime = LIMITS | ({"disk": "32MiB", "disk_in_memory": True} if task == "small-disk" else {})
    settings = {"harness": OWN_AGENT} if task == "agent-program" else {}
    return await attempt(name, options | {"grading": grading}, commands, at_once, runtime, **settings)
