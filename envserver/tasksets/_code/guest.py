"""Runs a model's program on a batch of tests, inside the sandbox. It is sent as text, to Python 3.8 or later.

One interpreter compiles the program and imports its modules, and each test is a fork of it. Its standard input is a
sized request, and then each test's sized input. It prints a dot for each test that ends well, and stops at one that
does not, with that test's exit code. The outputs go, sized, to the file that the request names.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import builtins
import ctypes
import gc
import marshal
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NoReturn

OUT_OF_TIME = 124
BATCH_BYTES = 8 << 20
BATCH_SECONDS = 0.25
"""A batch ends after this much of the program's time, so that the worker can stop it at a wrong output."""
NEXT_TEST = "\0"
"""Divides the tests' standard error."""

_LARGEST_FILE = 256 << 20
_TICK = 0.1
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_FEW_OBJECTS = 2000
_PRELOADED = {
    *("array", "bisect", "collections", "copy", "dataclasses", "datetime", "decimal", "enum", "fractions", "functools"),
    *("heapq", "itertools", "json", "math", "operator", "queue", "random", "re", "string", "threading", "typing"),
}
_prctl = ctypes.CDLL(None).prctl


def serve_tests(request: dict[str, Any]) -> dict[str, Any]:
    """Fork for each test. Only the forks return, each with its own test's request."""
    outputs: list[bytes] = []
    spent, size, code = 0.0, 0, 0
    while len(outputs) < request["tests"] and spent < BATCH_SECONDS and size < BATCH_BYTES:
        folder = f"{request['outputs']}-{len(outputs)}"
        os.mkdir(folder)  # noqa: PTH102
        files = [_nameless_file(folder), _nameless_file(folder)]  # real files: fast readers ask for their size
        if request["kind"] != "check":
            _receive_into(files[0])
        os.write(2, NEXT_TEST.encode())
        if (job := os.fork()) == 0:
            return _become_test(request, folder, files)
        # A slow test starts again in the next batch, once the outputs before it are known to be right.
        code, seconds = _supervise(job, BATCH_SECONDS if outputs else request["seconds"])
        if code:
            code = 0 if outputs and code == OUT_OF_TIME else code
            break
        outputs.append(os.pread(files[1], min(os.fstat(files[1]).st_size, request["most"]), 0))
        spent, size = spent + seconds, size + len(outputs[-1])
        os.write(1, b".")
        for file in files:
            os.close(file)
        try:  # noqa: SIM105
            os.rmdir(folder)  # noqa: PTH106
        except OSError:
            pass
    with open(request["outputs"], "xb") as results:  # noqa: PTH123  (a pipe left there would block)
        results.writelines(len(output).to_bytes(8, "big") + output for output in outputs)
    os._exit(code)


def _warm_up() -> dict[str, Any]:
    """Do once what every test would, without running any of the program."""
    # Other processes of the same user can then neither trace this one, nor read its memory or open its files.
    if _set(_SET_DUMPABLE, 0) or _set(_SET_CHILD_SUBREAPER, 1):
        sys.exit("cannot hide the tests from the program")
    request: dict[str, Any] = _receive()
    os.environ.clear()
    getattr(sys, "set_int_max_str_digits", int)(0)
    builtins.exit = builtins.quit = sys.exit  # type: ignore[assignment]  # -S leaves them out
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
    name = "__main__" if request["kind"] == "stdin" else "solution"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = "solution.py"
    exec(request["preamble"], vars(module))
    request["names"], request["code"] = (
        vars(module),
        compile(request["program"], "solution.py", "exec", dont_inherit=True),
    )
    for name in _PRELOADED.intersection(request["code"].co_names) | ({"json"} if request["kind"] == "call" else set()):
        __import__(name)
    request["stdout"], request["exit_hooks"] = sys.stdout, atexit._ncallbacks()
    gc.freeze()  # a fork's collector would otherwise copy every page
    return request


def _set(option: int, value: int) -> int:
    return int(_prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _nameless_file(folder: str) -> int:
    file = os.open(f"{folder}/file", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    os.unlink(f"{folder}/file")  # noqa: PTH108
    return file


def _receive() -> Any:
    return marshal.loads(_exactly(int.from_bytes(_exactly(8), "big")))


def _receive_into(file: int) -> None:
    data, done = memoryview(_exactly(int.from_bytes(_exactly(8), "big"))), 0
    while done < len(data):
        done += os.pwrite(file, data[done:], done)


def _exactly(size: int) -> bytearray:
    """Read unbuffered, since what follows must not reach this process's memory yet."""
    data = bytearray()
    while len(data) < size:
        data += os.read(0, min(size - len(data), 1 << 20)) or sys.exit("the request was cut short")
    return data


def _become_test(request: dict[str, Any], folder: str, files: list[int]) -> dict[str, Any]:
    os.setpgid(0, 0)
    os.chdir(folder)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"], request["seconds"] + 1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))
    if request["kind"] != "check":
        os.dup2(files[0], 0)
    os.dup2(files[1], 1)
    for file in files:
        os.close(file)
    return request


def _supervise(job: int, limit: float) -> tuple[int, float]:
    """Wait for a test, end all that it started, and return its exit code and the seconds that it took.

    The limit is on the CPU time of all its processes together, and apart from that, on time asleep. Waiting for a busy
    machine's CPU counts as neither.
    """
    status, ended, asleep, unaccounted, is_late = None, 0.0, 0.0, 0.0, False
    next_tick = time.monotonic() + _TICK
    while True:
        try:
            pid, ending, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            break
        if pid:
            ended += usage.ru_utime + usage.ru_stime
            status = ending if pid == job else status
        elif status is not None or is_late:
            _kill(-job, *_descendants())
            _signal.sigtimedwait([_signal.SIGCHLD], _TICK)
        else:
            _signal.sigtimedwait([_signal.SIGCHLD], max(0, next_tick - time.monotonic()))
        if time.monotonic() >= next_tick and status is None:
            next_tick, living = time.monotonic() + _TICK, _descendants()
            asleep += 0 if any(map(_is_running, living)) else _TICK
            # The kernel keeps no account of the children of a process that ignores SIGCHLD.
            unaccounted += _TICK * any(int(stat[30]) >> _signal.SIGCHLD - 1 & 1 for stat in living.values())
            running = sum(sum(map(int, stat[11:15])) for stat in living.values()) / os.sysconf("SC_CLK_TCK")
            is_late = is_late or asleep >= limit or ended + running + unaccounted > limit
    assert status is not None
    if is_late or ended > limit or (os.WIFSIGNALED(status) and os.WTERMSIG(status) == _signal.SIGXCPU):
        return OUT_OF_TIME, limit
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status), ended + asleep


def _descendants() -> dict[int, list[bytes]]:
    """Read the status of every process below this one. Parents come first, so a child's time is not counted twice."""
    stats = {pid: _stat(f"/proc/{pid}") for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc"))))}  # noqa: PTH208
    found: dict[int, list[bytes]] = {}
    parents = {os.getpid()}
    while children := {pid: stat for pid, stat in stats.items() if stat and int(stat[1]) in parents}:
        found.update(children)
        parents = set(children)
    return found


def _stat(folder: str) -> list[bytes]:
    """Read the fields that follow a process's or thread's name, or none if it has gone."""
    try:
        with open(f"{folder}/stat", "rb") as stat:  # noqa: PTH123
            return stat.read().rpartition(b") ")[2].split()
    except OSError:
        return []


def _is_running(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return True
    return any(_stat(f"/proc/{pid}/task/{thread}")[:1] in ([b"R"], [b"D"]) for thread in threads)


def _kill(*targets: int) -> None:
    for target in targets:
        try:  # noqa: SIM105
            os.kill(target, _signal.SIGKILL)
        except OSError:
            pass


def _run_script(request: dict[str, Any]) -> None:
    _set(_SET_DUMPABLE, 1)
    try:
        exec(request["code"], request["names"])
    except SystemExit as ending:
        if ending.code is not None and ending.code != 0:
            raise


def _run_call(request: dict[str, Any]) -> None:
    import json

    _set(_SET_DUMPABLE, 1)
    arguments, output = sys.stdin.buffer.read(), os.dup(1)
    _silence()
    with open(output, "w") as file:  # noqa: PTH123
        file.write(json.dumps(_function(request)(*json.loads(arguments)), default=_plain))


def _exit_if_tidy(request: dict[str, Any]) -> None:
    """Skip the interpreter's shutdown, which takes longer than most tests, where the program could not tell."""
    if _thread._count() or atexit._ncallbacks() != request["exit_hooks"] or sys.stdout is not request["stdout"]:
        return
    made = gc.get_objects()
    if len(made) < _FEW_OBJECTS and not any(hasattr(kind, "__del__") for kind in set(map(type, made))):
        if not sys.stdout.closed:
            sys.stdout.flush()
        os._exit(0)


def _run_check(request: dict[str, Any]) -> None:
    """The program gets a process of its own, forked before the check is read. Only plain data comes back from it."""
    import ast
    import pickle
    import random

    calls, results = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(calls[1])
        os.close(results[0])
        _silence()
        _serve(request, os.fdopen(calls[0], "rb"), os.fdopen(results[1], "wb"))
    os.close(calls[0])
    os.close(results[1])
    check = ast.parse(_receive())
    for node in ast.walk(check):  # now, before the program could change a module's file
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            exec(compile(ast.Module([node], []), "check.py", "exec"), {})

    class DataOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return {"builtins.complex": complex}[f"{module}.{name}"]

    to_program, from_program = os.fdopen(calls[1], "wb"), os.fdopen(results[0], "rb")

    def candidate(*arguments: object, **named: object) -> object:
        try:
            pickle.dump((arguments, named), to_program)
            to_program.flush()
            raised, value = DataOnly(from_program).load()
        except BaseException:
            os._exit(1)  # a check may catch exceptions
        if raised:
            raise _exception(raised)
        return value

    names: dict[str, Any] = {"__name__": "check"}
    exec(request["preamble"], names)
    names[request["function"]] = candidate
    random.seed(0)
    exec(compile(check, "check.py", "exec"), names)
    names["check"](candidate)
    os._exit(0)


def _exception(name: object) -> Exception:
    kind = vars(builtins).get(str(name))
    is_error = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
    return kind() if kind and is_error else RuntimeError()


def _serve(request: dict[str, Any], calls: BinaryIO, results: BinaryIO) -> NoReturn:
    import pickle

    try:
        calls.peek()  # type: ignore[attr-defined]  # the check has been read by the first call
        function = _function(request)
        while True:
            arguments, named = pickle.load(calls)
            try:
                result = None, _plain(function(*arguments, **named))
            except Exception as error:
                result = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), None  # type: ignore[assignment]
            pickle.dump(result, results, protocol=4)
            results.flush()
    finally:
        os._exit(1)


def _plain(value: Any) -> Any:
    """A Counter as a dict, a named tuple as a tuple, a Fraction as a float, and so on."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if type(value).__name__ in ("Fraction", "Decimal"):
        return int(value) if value == int(value) else float(value)
    return value


def _function(request: dict[str, Any]) -> Any:
    names, name = request["names"], request["function"]
    exec(request["code"], names)
    return getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]


def _silence() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    os.close(nowhere)


if __name__ == "__main__":
    _kept = sys.modules["__main__"]  # a program takes its place
    _request = serve_tests(_warm_up())
    {"stdin": _run_script, "call": _run_call, "check": _run_check}[_request["kind"]](_request)
    _exit_if_tidy(_request)
    del _request  # so that the program's objects are finalized as they are in a script
    gc.unfreeze()
