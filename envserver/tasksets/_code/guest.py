"""Runs one test of a model's program, inside the sandbox. It is sent as text, to Python 3.8 or later.

It starts once for each test, so it imports as little as it can. Its standard input is a sized request, and then, for a
`check` test, a second one that holds the check.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import marshal
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NoReturn

OUT_OF_TIME = 124

_LARGEST_FILE = 256 << 20
_TICK = 0.1
_SET_DUMPABLE = 4


def main() -> None:
    request = _receive()
    if request["kind"] == "check":
        _hide()
    os.mkdir(request["folder"])  # noqa: PTH102
    os.chdir(request["folder"])
    os.environ.clear()
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    if job := os.fork():
        _supervise(job, request["seconds"])
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"], request["seconds"] + 1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))
    getattr(sys, "set_int_max_str_digits", int)(0)
    {"stdin": _run_script, "call": _run_call, "check": _run_check}[request["kind"]](request)


def _receive() -> Any:
    """Unbuffered: what follows must not reach this process's memory yet."""

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += os.read(0, size - len(data)) or sys.exit("the request was cut short")
        return bytes(data)

    return marshal.loads(exactly(int.from_bytes(exactly(8), "big")))


def _hide() -> None:
    """Other processes of the same user can then neither trace this one, nor read its memory or open its files."""
    import ctypes

    if ctypes.CDLL(None).prctl(_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
        sys.exit("cannot hide the check from the program")


def _supervise(job: int, seconds: int) -> NoReturn:
    """The kernel limits CPU time, and this limits time asleep. Waiting for a busy machine's CPU counts as neither."""
    asleep = 0.0

    def tick(*_: object) -> None:
        nonlocal asleep
        asleep += 0.0 if _anything_runs() else _TICK
        if asleep >= seconds:
            os.kill(job, _signal.SIGKILL)
        _signal.setitimer(_signal.ITIMER_REAL, _TICK)

    _signal.signal(_signal.SIGALRM, tick)
    _signal.setitimer(_signal.ITIMER_REAL, _TICK)
    status = os.waitpid(job, 0)[1]
    _signal.signal(_signal.SIGALRM, _signal.SIG_IGN)
    try:  # noqa: SIM105
        os.killpg(job, _signal.SIGKILL)
    except OSError:
        pass
    if os.WIFEXITED(status):
        os._exit(os.WEXITSTATUS(status))
    os._exit(OUT_OF_TIME if asleep >= seconds or os.WTERMSIG(status) == _signal.SIGXCPU else 128 + os.WTERMSIG(status))


def _anything_runs() -> bool:
    for pid in os.listdir("/proc"):  # noqa: PTH208
        if pid.isdigit() and int(pid) not in (os.getpid(), os.getppid()):
            try:
                for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                    with open(f"/proc/{pid}/task/{thread}/stat", "rb") as stat:  # noqa: PTH123
                        if stat.read().rpartition(b") ")[2][:1] in (b"R", b"D"):
                            return True
            except OSError:
                continue
    return False


def _run_script(request: dict[str, Any]) -> None:
    with open("input", "wb") as file:  # noqa: PTH123  (a real file: fast readers ask for its size)
        file.write(request["input"])
    _redirect("input", "output")
    _load(request, "__main__")


def _run_call(request: dict[str, Any]) -> None:
    import json

    _redirect(os.devnull, os.devnull)
    with open("output", "w") as output:  # noqa: PTH123
        output.write(json.dumps(_function(request)(*json.loads(request["input"]))))


def _run_check(request: dict[str, Any]) -> None:
    """The program gets a process of its own, forked before the check is read. Only plain data comes back from it."""
    import ast
    import pickle
    import random

    calls, results = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(calls[1])
        os.close(results[0])
        _redirect(os.devnull, os.devnull)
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
    """A Counter as a dict, a named tuple as a tuple, and so on."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return value


def _function(request: dict[str, Any]) -> Any:
    names, name = _load(request, "solution"), request["function"]
    return getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]


def _load(request: dict[str, Any], name: str) -> dict[str, Any]:
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = "solution.py"
    builtins.exit = builtins.quit = sys.exit  # type: ignore[assignment]  # -S leaves them out
    exec(request["preamble"], vars(module))
    exec(compile(request["program"], "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def _redirect(stdin: str, stdout: str) -> None:
    for target, file in enumerate((os.open(stdin, os.O_RDONLY), os.open(stdout, os.O_WRONLY | os.O_CREAT, 0o644))):
        os.dup2(file, target)
        os.close(file)


if __name__ == "__main__":
    _kept = sys.modules["__main__"]  # a program takes its place
    main()
