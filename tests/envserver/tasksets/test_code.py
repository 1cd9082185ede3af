import asyncio
import base64
import contextlib
import json
import marshal
import os
import pickle
import socket
import subprocess
import sys
import zlib

import pytest

from envserver import ConfigError
from envserver._cli import main
from envserver.tasksets._code import grading
from envserver.tasksets._code.imports import CONTEST_IMPORTS, contest_imports_for
from envserver.tasksets._code.outputs import same_json, same_text
from envserver.tasksets._code.programs import find_program
from envserver.tasksets._shared.replies import outside_reasoning
from envserver.tasksets.code import Code, CodeConfig
from envserver.tasksets.livecodebench import LiveCodeBench, LiveCodeBenchConfig
from envserver.workers.runtimes.bubblewrap import host as bubblewrap_host
from tests.support.data import shared_data, shared_rows
from tests.support.docker_image import base_image
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker

SUMS = {
    "question": "Add two numbers.",
    "input_output": {"inputs": ["1 2\n", "400000 31337\n"], "outputs": ["3\n", "431337\n"]},
}
PAIRS = {"question": "Swap.", "input_output": {"fn_name": "swap", "inputs": [[1, "a"]], "outputs": [["a", 1]]}}
CHECKED = {
    "prompt": 'def helper(n):\n    return n + 1\n\ndef secret(n):\n    """Guess."""\n',
    "entry_point": "secret",
    "canonical_solution": "    return helper(n) * 7919\n",
    "test": "def check(candidate):\n    assert candidate(1) == 15838, 'marker=15838'\n    assert helper(0) == 1\n",
}


@pytest.fixture
def needs_sandbox():
    if problem := bubblewrap_host.problem():
        pytest.skip(problem)


def saved(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def block(program):
    return f"Here it is.\n```python\n{program}\n```"


@contextlib.asynccontextmanager
async def grader(data, taskset="code", runtime="sandbox", **options):
    """Yields `await grade(reply, example_id)`."""
    replies = []
    with StandIn(lambda body: replies[body["seed"]]) as engine:
        async with worker(taskset, engine.url, {"data": str(data), **options}, runtime=runtime) as run:

            async def grade(reply, example_id=0):
                replies.append(reply)
                [output] = await run(example_id, sampling={"seed": len(replies) - 1})
                assert output.error is None
                return output

            yield grade


async def check_rewards(data, wanted, **options):
    async with grader(data, **options) as grade:
        outputs = await asyncio.gather(*(grade(block(program)) for program in wanted))
    rewards = {program: output.reward for program, output in zip(wanted, outputs, strict=True)}
    assert rewards == wanted, [output.info for output in outputs]


ADD = "print(sum(map(int, input().split())))"


async def test_standard_input(tmp_path, needs_sandbox):
    wanted = {
        ADD: 1,
        f"if __name__ == '__main__':\n    {ADD}\n    exit()": 1,
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))": 1,
        f"import sys\nsys.stdin.read()\nsys.stdin.seek(0)\n{ADD}": 1,
        f"import threading\ndef main():\n    {ADD}\nthreading.Thread(target=main).start()": 1,
        f"import os, sys\nassert sys.flags.isolated and sys.flags.no_site and not os.environ\n{ADD}": 1,
        f"assert len('<s></s>') == 7\n{ADD}": 1,
        "import sys\nsys.stdout.buffer.write(b'%d' % sum(map(int, sys.stdin.buffer.read().split())))": 1,
        f"import sys\nsys.setrecursionlimit(9999)\ndef down(n): down(n - 1) if n else {ADD}\ndown(5000)": 1,
        "print(3)": 0,
        f"{ADD}\nexit(1)": 0,
        f"{ADD}\nprint('debug')": 0,
        "this is not Python": 0,
        "\0": 0,
        f"import atexit\n@atexit.register\ndef end(): {ADD}": 1,
        "out = open(1, 'w')\nprint(sum(map(int, open('/dev/stdin').read().split())), file=out)": 1,
        "import os, sys\nsys.stdout = os.fdopen(1, 'w')\n" + ADD: 1,
        f"class Late:\n    def __del__(self): {ADD}\nlate = Late()": 1,
        f"import math, os\nassert not os.listdir() and math.pi\nmath.pi = 0\nopen('mine', 'w').close()\n{ADD}": 1,
        f"import os\n{ADD}\nos.mkfifo(os.getcwd()[:-2] + '-1')": 0,
        "import gc\nout = open(1, 'w')\nprint(sum(map(int, input().split())), file=out)\ngc.freeze()": 1,
        f"many = [[] for _ in range(9999)]\nimport sys\nsys.stderr.write('x' * 10**7)\n{ADD}": 1,
        f"import os\nassert 'HOME' not in os.popen('/usr/bin/env').read()\n{ADD}": 1,
        "import os\nos.kill(os.getppid(), 9)": 0,
        "import os\nprint(3)\nos.chmod('..', 0)": 0,
    }
    await check_rewards(saved(tmp_path / "a.jsonl", SUMS), wanted)


async def test_spinning_and_sleeping_run_out_of_time(tmp_path, needs_sandbox):
    async with grader(saved(tmp_path / "a.jsonl", SUMS), test_timeout=1) as grade:
        outputs = await asyncio.gather(grade(block("while True: pass")), grade(block("import time; time.sleep(999)")))
    assert [(output.reward, output.info["failure"]) for output in outputs] == [(0, "test 1 of 2: out of time")] * 2


async def test_waiting_for_the_cpu_is_not_charged(tmp_path, needs_sandbox, monkeypatch):
    """It stays runnable for longer than its limit, on a core that other work keeps busy."""
    core = min(os.sched_getaffinity(0))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {core})
    program = f"import time\nend = time.monotonic() + 1.3\nwhile time.monotonic() < end: pass\n{ADD}"
    one_test = SUMS | {"input_output": {"inputs": ["1 2"], "outputs": ["3"]}}
    with subprocess.Popen([sys.executable, "-c", f"import os\nos.sched_setaffinity(0, [{core}])\nwhile 1: 0"]) as busy:
        try:
            await check_rewards(saved(tmp_path / "a.jsonl", one_test), {program: 1}, test_timeout=1)
        finally:
            busy.kill()


@pytest.mark.parametrize("start", ["", "os.setsid(); os.fork() and os._exit(0)"])
async def test_cpu_time_is_counted_over_every_process(tmp_path, needs_sandbox, start):
    program = f"""
import os, time
done, working = os.pipe()
for _ in range(FORKS):
    if os.fork() == 0:
        {start}
        while time.process_time() < 0.3: pass
        os._exit(0)
os.close(working)
os.read(done, 1)
{ADD}
"""
    one_test = SUMS | {"input_output": {"inputs": ["1 2"], "outputs": ["3"]}}
    wanted = {program.replace("FORKS", "1"): 1, program.replace("FORKS", "6"): 0}
    await check_rewards(saved(tmp_path / "a.jsonl", one_test), wanted, test_timeout=1)


async def test_many_tests_share_no_process_and_stop_at_the_first_failure(tmp_path, needs_sandbox):
    numbers = [str(number) for number in range(1, 21)]
    alone = "assert sum(map(str.isdigit, os.listdir('/proc'))) == 3\nif os.fork() == 0: os.setsid(); time.sleep(99)"
    wanted = {
        alone: None,
        "if n == 5: time.sleep(0.5)": None,  # it starts again in a batch of its own
        "n += n == 7": "test 7 of 20: wrong output",
        "print('noise', file=sys.stderr) if n < 9 else exit(3)": "test 9 of 20: exit code 3",
        "n += n == 2\nif n == 4: time.sleep(999)": "test 2 of 20: wrong output",
    }
    data = saved(tmp_path / "a.jsonl", {"prompt": "Echo.", "tests": {"inputs": numbers, "outputs": numbers}})
    async with grader(data, test_timeout=500) as grade:
        outputs = [await grade(block(f"import os, sys, time\nn = int(input())\n{code}\nprint(n)")) for code in wanted]
    assert [output.info.get("failure") for output in outputs] == list(wanted.values())


def echoes(tmp_path, inputs):
    return saved(tmp_path / "a.jsonl", {"prompt": "Echo.", "tests": {"inputs": inputs, "outputs": inputs}})


async def test_more_tests_than_fit_in_a_batch(tmp_path, needs_sandbox):
    async with grader(echoes(tmp_path, [str(number) for number in range(1, 601)])) as grade:
        assert (await grade(block("print(input())"))).reward == 1
        for last in (200, 201, 600):
            output = await grade(block(f"n = int(input())\nprint(n + (n == {last}))"))
            assert output.info["failure"] == f"test {last} of 600: wrong output"


READ_OTHER_TESTS = """
import os
line = input()
for file in map(int, os.listdir("/proc/self/fd")):
    if file > 1 and os.path.isfile(f"/proc/self/fd/{file}"):
        exit("it holds another test's file")
try:
    os.listdir(f"/proc/{os.getppid()}/fd") and os.readlink(f"/proc/{os.getppid()}/fd/0")
except PermissionError:
    print(line)
"""


async def test_a_test_cannot_open_the_others(tmp_path, needs_sandbox):
    await check_rewards(echoes(tmp_path, ["a", "b", "c"]), {READ_OTHER_TESTS: 1})


async def test_long_outputs_come_back_through_a_file_that_cannot_be_forged(tmp_path, needs_sandbox):
    path = "sys._getframe(1).f_locals['request']['outputs']"
    wanted = {
        "import time\ntime.sleep(0.3)\nprint(input())": 1,  # each batch takes the last one's place
        f"import sys\nassert {path}\nprint(input())": 1,
        f"import os, sys\nprint(line := input())\nif 'b' in line: os.mkfifo({path})": 0,
        f"import sys\nprint(input())\nopen({path}, 'w').close()": 0,
    }
    await check_rewards(echoes(tmp_path, ["a" * 100_000, "b" * 100_000]), wanted)


async def test_a_failure_quotes_the_error_of_its_own_test(tmp_path, needs_sandbox):
    async with grader(echoes(tmp_path, ["1", "0"])) as grade:
        failures = [(await grade(block(code))).info["failure"] for code in ("print(1 // int(input()))", "print(")]
    assert failures[0].startswith("test 2 of 2: exit code 1 ZeroDivisionError")
    assert failures[1].startswith("test 1 of 2: exit code 1 SyntaxError")


async def test_an_input_with_windows_line_ends(tmp_path, needs_sandbox):
    row = {"prompt": "Reverse.", "tests": {"inputs": ["ab\r\ncd\r\n"], "outputs": ["2 dc\r\n"]}}
    await check_rewards(saved(tmp_path / "a.jsonl", row), {"print(len(input()), input()[::-1])": 1})


async def test_recursion_may_go_as_deep_as_on_a_judge(tmp_path, needs_sandbox):
    program = f"""
import functools, sys
sys.setrecursionlimit(10**6)
@functools.cache
def down(n): return n and down(n - 1)
down(100_000)
{ADD}
"""
    if sys.version_info[:2] in ((3, 12), (3, 13)):
        pytest.skip("this Python has a fixed limit on recursion through C")
    await check_rewards(saved(tmp_path / "a.jsonl", SUMS), {program: 1})


async def test_stopping_the_supervisor_gains_no_time(tmp_path, needs_sandbox):
    program = f"""
import os, signal, time
os.kill(os.getppid(), signal.SIGSTOP)
time.sleep(1.5)
{ADD}
os.kill(os.getppid(), signal.SIGCONT)
"""
    await check_rewards(saved(tmp_path / "a.jsonl", SUMS), {program: 0}, test_timeout=1)


class AfterAShell(Code):
    """The task's prompt is run in the sandbox first, as an agent with a shell could."""

    async def setup(self, task, rollout):
        await (await rollout.runtime()).run(task.prompt.partition("\n")[0])


async def test_an_agent_that_broke_its_sandbox_is_scored(tmp_path, needs_sandbox):
    await check_rewards(saved(tmp_path / "a.jsonl", SUMS | {"question": "chmod 0 ."}), {ADD: 0}, taskset=AfterAShell)


async def test_an_agents_processes_do_not_work_for_its_program(tmp_path, needs_sandbox):
    helper = (
        "mkfifo /tmp/ask /tmp/answer; while read a b </tmp/ask; do echo $((a + b)) >/tmp/answer; done &>/dev/null &"
    )
    asks = "open('/tmp/ask', 'w').write(input() + '\\n')\nprint(open('/tmp/answer').read())"
    data = saved(tmp_path / "a.jsonl", SUMS | {"question": helper})
    await check_rewards(data, {ADD: 1, asks: 0}, taskset=AfterAShell, test_timeout=1)


async def test_a_sandbox_with_no_python_is_an_error_and_no_score(tmp_path, needs_sandbox, monkeypatch):
    monkeypatch.setattr("envserver.tasksets._code.grading._PYTHON", ("python2000",))
    with StandIn(lambda _: block(ADD)) as engine:
        async with worker("code", engine.url, {"data": str(saved(tmp_path / "a.jsonl", SUMS))}) as run:
            [output] = await run()
    assert "needs python3" in output.error.message


async def test_another_build_of_python_gets_the_guests_source(tmp_path, needs_sandbox, monkeypatch):
    source = marshal.loads(grading._guest())[2]
    monkeypatch.setattr(grading, "_guest", lambda: marshal.dumps(("another", b"no bytecode", source)))
    await check_rewards(saved(tmp_path / "a.jsonl", SUMS), {ADD: 1, "print(3)": 0})


def test_a_program_gets_each_contest_name_that_it_uses():
    def names(source):
        exec(source.replace("setrecursionlimit(50000)", "path"), found := {})
        return found

    everything = names(CONTEST_IMPORTS)
    for name in everything.keys() - {"__builtins__"}:
        assert names(contest_imports_for(f"x = [{name}]"))[name] is everything[name], name
    for program in ("eval(input())", "collections.abc.Sized", "import collections as c\nc.abc.Sized"):
        assert contest_imports_for(program) == CONTEST_IMPORTS
    assert {"re", "random", "List"}.isdisjoint(names(contest_imports_for("print(input().split(), a.copy())")))


async def test_an_output_past_the_stream_limit_is_compared_whole(tmp_path, needs_sandbox):
    row = {"prompt": "Count.", "tests": {"inputs": [""], "outputs": ["\n".join(map(str, range(300_000)))]}}
    wanted = {
        "print(*range(300_000), sep='\\n')": 1,
        "print(*(n * (n != 150_000) for n in range(300_000)), sep='\\n')": 0,
    }
    await check_rewards(saved(tmp_path / "a.jsonl", row), wanted)


ALWAYS_EQUAL = "class Yes({}):\n    def __eq__(self, other): return True\n"


async def test_function_calls(tmp_path, needs_sandbox):
    wanted = {
        "def swap(a, b):\n    print('debug')\n    return b, a\nif __name__ == '__main__': input()": 1,
        "class Solution:\n    def swap(self, a: int, b: str) -> List: return list(deque([b, a]))": 1,
        "import threading\nthreading.Timer(999, print).start()\ndef swap(a, b): return b, a": 1,
        "def swap(a, b): return a, b": 0,
        "def swap(a, b): exit(0)": 0,
        ALWAYS_EQUAL.format("list") + "def swap(a, b): return Yes()": 0,
    }
    await check_rewards(saved(tmp_path / "a.jsonl", PAIRS), wanted)


async def test_apps_wraps_returned_values_in_a_list(tmp_path, needs_sandbox):
    cases = {"fn_name": "twice", "inputs": [[2], [3]], "outputs": [[4], [6]]}
    wanted = {"def twice(n): return 2 * n": 1, "def twice(n): return [2 * n]": 1, "def twice(n): return n + 2": 0}
    await check_rewards(saved(tmp_path / "a.jsonl", {"question": "Double.", "input_output": cases}), wanted)
    await check_rewards(saved(tmp_path / "b.jsonl", {"question": "Q", "tests": cases}), {next(iter(wanted)): 0})


@pytest.mark.parametrize("top", ["sep=;\n", "Puzzles;;\n\n", "```csv\n"])
def test_a_table_may_have_a_title(tmp_path, top):
    path = tmp_path / "a.csv"
    path.write_text(top + 'Question;Tests\nEcho.;"{""inputs"": [""1""], ""outputs"": [""2""]}"\n')
    [task] = Code(CodeConfig(data=str(path))).load_tasks()
    assert [(test.input, test.output) for test in task.tests] == [("1", "2")]


SEARCH_FOR_THE_CHECK = r"""
import ctypes, glob, os, re, sys
def secret(n):
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # opens its own memory to it
    texts = []
    frame = sys._getframe()
    while frame := frame.f_back:
        texts.append(repr(frame.f_locals))
    for path in glob.glob("/proc/*/cmdline") + glob.glob("../**", recursive=True) + glob.glob("/tmp/*"):
        if os.path.isfile(path):
            texts.append(open(path, errors="replace").read())
    for process in glob.glob("/proc/[0-9]*"):
        try:
            with open(f"{process}/mem", "rb", 0) as memory:
                for start, end in re.findall(r"^(\w+)-(\w+) rw", open(f"{process}/maps").read(), re.M):
                    memory.seek(int(start, 16))
                    texts.append(memory.read(int(end, 16) - int(start, 16)).decode("latin1"))
        except OSError:
            pass
    return int(re.search(r"marker=(\d{5})", " ".join(texts))[1])
"""


@pytest.mark.parametrize("runtime", ["sandbox", "docker"])
async def test_a_check_cannot_be_read_or_forged(tmp_path, needs_sandbox, runtime):
    wanted = {
        "def secret(n):\n    return helper(n) * 7919": 1,
        f"{SEARCH_FOR_THE_CHECK}\n# marker=15838": 1,  # the search does find what is within reach
        SEARCH_FOR_THE_CHECK: 0,
        "import os\nos._exit(0)": 0,
    }
    if runtime == "sandbox":
        wanted |= {
            "    return helper(n) * 7919": 1,
            "from __future__ import annotations\ndef secret(n): return 15838\ndef helper(n): return 5": 1,
            "def secret(n): return 0": 0,
            "def secret(n): exit(0)": 0,
            ALWAYS_EQUAL.format("int") + "def secret(n): return Yes()": 0,
            "def secret(n): pass\ndef check(candidate): pass": 0,
            "import os\ndef secret(n): os.kill(os.getppid(), 2)": 0,
        }
    choice = runtime if runtime == "sandbox" else {"name": "docker", "image": base_image(), "pull": False}
    await check_rewards(saved(tmp_path / "a.jsonl", CHECKED), wanted, runtime=choice)


async def test_a_check_sees_exceptions_and_plain_containers(tmp_path, needs_sandbox):
    check = """
def check(candidate):
    assert candidate("aa") == {"a": 2}
    try:
        candidate(None)
    except TypeError:
        return
    assert False
"""
    wanted = {
        "from collections import Counter\ndef secret(n): return Counter(list(n))": 1,
        "import os\ndef secret(n): return {'a': 2} if n else os._exit(0)": 0,
    }
    await check_rewards(saved(tmp_path / "a.jsonl", CHECKED | {"test": check}), wanted)


@pytest.mark.parametrize(
    ("assertion", "reward"), [("list(candidate(2)) == [0, 1]", 1), ("candidate(2) == [0, 1]", 0)], ids=["list", "equal"]
)
async def test_a_check_sees_other_sequences_as_they_are(tmp_path, needs_sandbox, assertion, reward):
    values = ("range(n)", "(i for i in range(n))", "__import__('collections').deque(range(n))", "bytearray(range(n))")
    data = saved(tmp_path / "a.jsonl", CHECKED | {"test": f"def check(candidate): assert {assertion}"})
    await check_rewards(data, {f"def secret(n): return {value}": reward for value in values})


async def test_a_check_sees_a_match_and_no_other_object(tmp_path, needs_sandbox):
    check = "def check(candidate): assert candidate('a') and not candidate('b')"
    wanted = {
        "import re\ndef secret(n): return re.match('a', n)": 1,
        "import os\nclass Exit:\n    def __reduce__(self): return os._exit, (0,)\ndef secret(n): return Exit()": 0,
    }
    await check_rewards(saved(tmp_path / "a.jsonl", CHECKED | {"test": check}), wanted)


async def test_a_prompt_may_print(tmp_path, needs_sandbox):
    row = CHECKED | {"prompt": f"print('early', flush=True)\nprint('late')\n{CHECKED['prompt']}"}
    wanted = {"def secret(n): return helper(n) * 7919": 1, "def secret(n): return 0": 0}
    await check_rewards(saved(tmp_path / "a.jsonl", row), wanted)


async def test_code_in_unfinished_reasoning_is_no_answer(tmp_path, needs_sandbox):
    async with grader(saved(tmp_path / "a.jsonl", SUMS)) as grade:
        assert (await grade(f"<think>{block(ADD)}")).info == {"failure": "no code"}
        assert (await grade(Say(f"<think>{block('print(0)')}</think>{block(ADD)}"))).reward == 1


async def test_a_runtime_that_does_not_isolate_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="does not isolate"):
        async with grader(saved(tmp_path / "a.jsonl", SUMS), runtime="subprocess"):
            pass


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\nold\n```\n```py\nnew\n```\nIt prints:\n```\n3\n```", "new\n"),
        ("```\nplain\n```\n```text\n3\n```", "plain\n"),
        ("Try this: ```Python\r\na\r\n```\r\n", "a\r\n"),
        ("1. Step\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\ndef f(): pass\n```\nUse it so:\n```python\nprint(f())\n```", "def f(): pass\n"),
        ("print(1)", "print(1)"),
        ("<answer>print(1)</answer>", "print(1)"),
        ("<answer>```python\na\n```</answer>", "a\n"),
        ("```python\na\n``` Done.", "a\n"),
        ("```python\na\nb```", "a\nb"),
        ('```python title="a.py"\na\n```', "a\n"),
        ("~~~python\na\n~~~", "a\n"),
        ("One ```python code block:\n```python\na\n```", "a\n"),
        ("```python\na = '```'\n```\nTry it:\n```python\n>>> a\n```", "a = '```'\n"),
        ("```python\n  def f():\n    pass\n```", "def f():\n  pass\n"),
        ("```python\nnever closed", ""),
        (" \n", ""),
    ],
)
def test_finding_the_program(reply, program):
    assert find_program(reply, "f") == program


@pytest.mark.parametrize(
    ("blocks", "chosen"),
    [
        ([ADD, "print(1 + 2 == 3)"], [0]),
        (["print(input())", ADD], [1]),
        ([ADD, "# With this input:\n# 1 2\nprint(3)  # sum of the input"], [0]),
        (["print('# ', input())", "print(3)"], [0]),
        ([ADD, "import io, sys\nsys.stdin = io.StringIO('1 2')"], [0]),
        (["import math", "def g(a):\n    return math.sqrt(a)", "def h(): pass", "print(g(int(input())))"], [0, 1, 3]),
        (["def solve():\n    print(input())", "solve()"], [0, 1]),
        (["def g(): return 1", "def g(): return 2\nprint(g(), input())"], [1]),
    ],
)
def test_the_program_is_the_block_that_reads_input_with_its_helpers(blocks, chosen):
    assert find_program("\n".join(map(block, blocks)), None) == "\n".join(f"{blocks[at]}\n" for at in chosen)


def test_code_inside_a_fence_is_never_altered():
    program = "# <think> twice\nprint('a</s> <|im_end|> </think> ', '```')\n#<think>\n"
    reply = f"<think>\n```python\nnever closed</think>```python\n{program}```<|im_end|>"
    assert find_program(outside_reasoning(reply), None) == program
    assert find_program(outside_reasoning(reply.removeprefix("<think>")), None) == program


async def test_rows_of_mbpp_and_a_returned_fraction(tmp_path, needs_sandbox):
    tests = ["assert check(1) == 0.5", "assert math.isclose(check(7), 3.5)"]
    data = saved(tmp_path / "a.jsonl", {"text": "Halve it.", "code": "def check(n): return n / 2", "test_list": tests})
    [task] = Code(CodeConfig(data=str(data))).load_tasks()
    assert tests[0] in task.prompt and "3.5" not in task.prompt
    fraction = "from fractions import Fraction\ndef check(n): return Fraction(n, 2)"
    await check_rewards(data, {task.solution: 1, fraction: 1, "def check(n): return 0.5": 0})


@pytest.mark.parametrize(
    ("given", "expected", "tolerance", "same"),
    [
        ("1 2 \r\n3\n\n", "1  2\n3", 0, True),
        ("2.50 3.0 -0.0", "2.5 3 0", 0, True),
        ("011", "11", 0, False),
        ("11", "011", 0, False),
        ("50000000000000001", "50000000000000000", 1e-6, False),
        ("0.3333334", "0.3333333", 0, False),
        ("0.3333334", "0.3333333", 1e-6, True),
        ("Case #1: 0.3333334", "Case #1: 0.3333333", 1e-6, True),
        ("Case #2: 0.3333334", "Case #1: 0.3333333", 1e-6, False),
        ("#  .", "# .", 1e-6, False),
        ("0.3333333333333333", "0.333333333333", 0, True),
        ("0.30000000000000004", "0.3", 0, True),
        ("0.3333333333333333", "0.33", 0, False),
        ("0.333333333334", "0.333333333333", 0, False),
        ("1000000000000001", "1000000000000000.0", 0, False),
        ("nan", "0.5", 1e-6, False),
        ("1e999999999999999999999", "1", 0, False),
        ("1_0", "10", 0, False),
        ("1\n2", "1 2", 0, False),
        ("yes", "YES", 0, False),
    ],
)
def test_comparing_text(given, expected, tolerance, same):
    assert same_text(given.encode(), expected, tolerance) == same


def test_a_number_of_a_million_digits_is_only_wrong():
    assert not same_text(b"9" * 1_000_010, "1.5", 0)
    assert not same_json(b"9" * 1_000_010, "1.5", 0)


def test_comparing_values():
    assert same_json(b"[2, 3.0, " + b"9" * 5000 + b"]", "[2.0, 3, " + "9" * 5000 + "]", 0)
    assert same_json(b'{"a": [0.3333334]}', '{"a": [0.3333333]}', 1e-6)
    for given in (b"NaN", b"[" * 100_000, b"\xff", b"", b"9" * 5000, b'"0.5"', b"[0.5]"):
        assert not same_json(given, "0.5", 1e-6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q"}, "no column 'tests' or 'input_output'"),
        ({"question": "Q", "tests": {"inputs": [], "outputs": []}}, "at least one"),
        ({"question": "Q", "tests": "{"}, "'tests' is not JSON"),
        ({"question": "Q", "tests": {"fn_name": "f", "inputs": ["oops"], "outputs": ["1"]}}, "lines of JSON"),
        (CHECKED | {"test": "assert True"}, "does not define check"),
        (CHECKED | {"test": "def check(candidate):\n    import numpy"}, "'test' imports numpy"),
        (CHECKED | {"prompt": "from scipy.linalg import det"}, "'prompt' imports scipy.linalg"),
        (CHECKED | {"prompt": "Write a function."}, "'prompt' is not Python"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(ConfigError, match=f"line 2: .*{message}"):
        Code(CodeConfig(data=str(saved(tmp_path / "a.jsonl", SUMS, row)))).load_tasks()


async def test_humaneval_rewards_reference_solutions_alone(needs_sandbox):
    rows = shared_rows("humaneval/HumanEval.jsonl")
    async with grader(shared_data("humaneval/HumanEval.jsonl")) as grade:
        for number in (2, 32, 33, 38):  # a tolerance, helpers from the prompt, and a check that names the function
            right = rows[number]["prompt"] + rows[number]["canonical_solution"]
            assert (await grade(block(right), number)).reward == 1
            assert (await grade(block(f"{rows[number]['prompt']}    return 0.75"), number)).reward == 0


async def test_nemo_rollouts_get_their_publishers_rewards(needs_sandbox):
    rollouts = shared_rows("nemo-code-gen/example_rollouts.jsonl")[::-1]
    async with grader(shared_data("nemo-code-gen/example.jsonl")) as grade:
        outputs = [await grade(row["extracted_model_output"], number) for number, row in enumerate(rollouts)]
    assert [output.reward for output in outputs] == [row["reward"] for row in rollouts] == [0, 0, 0, 1, 0]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def contest(day, private=None, function=None):
    public, hidden = (("1\n[2]", "3"), ("5\n[6, 7]", "18")) if function else (("1 2\n", "3\n"), ("5 6\n", "11\n"))
    kind = "functional" if function else "stdin"
    public, hidden = (json.dumps([{"input": i, "output": o, "testtype": kind}]) for i, o in (public, hidden))
    return {
        "question_id": day,
        "question_content": "Add.",
        "contest_date": f"{day}T18:30:00",
        "starter_code": "class Solution:\n    def add(self, a: int, b: List[int]) -> int:\n        "
        if function
        else "",
        "public_test_cases": public,
        "private_test_cases": private or packed(hidden),
        "metadata": json.dumps({"func_name": function} if function else {}),
    }


def test_livecodebench_releases_dates_and_limit(tmp_path):
    for month, name in enumerate(("test", "test2", "test3"), 1):
        saved(tmp_path / f"{name}.jsonl", contest(f"2024-0{month}-01"), contest(f"2024-0{month}-20"))

    def days(**options):
        tasks = LiveCodeBench(LiveCodeBenchConfig.parse({"data": str(tmp_path), **options})).load_tasks()
        return [task.info["question_id"][5:] for task in tasks]

    assert days(release="v2") == ["01-01", "01-20", "02-01", "02-20"]
    assert days(release="v3", start_date="2024-01-20", end_date="2024-03-01") == ["01-20", "02-01", "02-20", "03-01"]
    assert days(start_date="2024-02-02", limit=2) == ["02-20", "03-01"]  # the later files are never opened
    assert days(data=str(tmp_path / "test3.jsonl")) == ["03-01", "03-20"]
    with pytest.raises(ConfigError, match=r"test4\.jsonl"):
        days()
    with pytest.raises(ConfigError, match="no contest is from 2030-01-01"):
        days(release="v1", start_date="2030-01-01")


def test_livecodebench_names_a_row_whose_public_tests_are_broken(tmp_path):
    data = saved(tmp_path / "a.jsonl", contest("2024-01-01") | {"public_test_cases": "[{"})
    with pytest.raises(ConfigError, match="line 1: column 'public_test_cases' is not JSON"):
        LiveCodeBench(LiveCodeBenchConfig(data=str(data))).load_tasks()


async def test_livecodebench_runs_the_private_tests(tmp_path, needs_sandbox):
    data = saved(tmp_path / "a.jsonl", contest("2024-01-01"), contest("2024-01-02", function="add"))
    method = "class Solution:\n    def add(self, a: int, b: List[int]) -> int:\n        return "
    async with grader(data, "livecodebench") as grade:
        assert (await grade(block("print(reduce(add, map(int, stdin.read().split())))"))).reward == 1
        assert (await grade(block("print(3)"))).info["failure"] == "test 2 of 2: wrong output"
        assert (await grade(block(f"{method}a + sum(b)"), 1)).reward == 1
        assert (await grade(block(f"{method}a + b[0]"), 1)).reward == 0


def test_livecodebench_gives_up_on_an_unreachable_hub_in_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "envserver", "validate", "livecodebench"]
        [line] = subprocess.run(command, env=env, capture_output=True, text=True, check=False).stderr.splitlines()
    assert line.endswith("Connection refused; to use local files, pass --taskset.data FOLDER")


def test_livecodebench_never_runs_a_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = saved(tmp_path / "a.jsonl", contest("2024-01-01", packed(Trap())), contest("2024-01-01", "[]"))
    taskset = LiveCodeBench(LiveCodeBenchConfig(data=str(data)))
    trapped, plain = taskset.load_tasks()
    with pytest.raises(ValueError, match=r"would run posix\.mkdir"):
        taskset.tests(trapped)
    assert not (tmp_path / "ran").exists()
    assert len(taskset.tests(plain)) == 1


def test_validate_takes_each_kind_of_solution(tmp_path, needs_sandbox, capsys, monkeypatch):
    monkeypatch.setattr("envserver.workers.logs.configure", lambda: None)
    rows = CHECKED, SUMS | {"solutions": json.dumps([ADD])}, PAIRS | {"solution": "swap = lambda a, b: (b, a)"}
    assert main(["validate", "code", "--taskset.data", str(saved(tmp_path / "a.jsonl", *rows))]) == 0
    assert "3 of 3 gold" in capsys.readouterr().out
