"""Runs a model's program on a batch of tests, inside the sandbox, on Python 3.8 or later.

One interpreter compiles the program and imports its modules, and each test is a fork of it. Its standard input is a
sized request, and then each test's input. It stops at a test that does not end well, with that test's exit code. It
prints how many ended well, and their sized outputs in hex. Long outputs go to the file that the request names instead.

After a fork, the first write to each page is a fault, and these faults are most of a small test's cost. So this imports
only the lightest modules, and does all that it can before the first fork or after the last.
"""

# ruff: noqa: PTH123, SIM115  (pathlib is slow to import, and each process ends with its files open)
from __future__ import annotations

import _ctypes
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import builtins
import gc
import marshal
import posix
import resource
import sys
import time
from _collections import deque  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NoReturn

OUT_OF_TIME = 124
BATCH_BYTES = 8 << 20

_LARGEST_FILE = 256 << 20
_STACK = 120 << 20  # Linux keeps 128 MiB free below the stack of a running process
_CHUNK = 64 << 10
_TICK = 0.1
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_CHILD_ENDED = (_signal.SIGCHLD,)
_PLAIN_KINDS = {f"{kind.__module__}.{kind.__name__}": kind for kind in (complex, range, bytearray, deque, iter, object)}
"""What a program's result may be built from, besides literals. None of them can run its code in the check's process."""
_PRCTL = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]


def serve_tests(request: dict[str, Any]) -> None:
    """Fork for each test. Only the forks return, each ready to run its test."""
    # Real files, since fast readers ask for their size.
    files = [(_input_file(request, size), _nameless_file(request)) for size in request["sizes"]]
    lowest, highest = files[0][0], files[-1][1]
    _set_limits()
    gc.freeze()  # a fork's collector would otherwise copy every page
    gc.freeze = lambda: None  # it would hide the program's objects from `_exit_if_tidy`
    ran, spent, size, code = 0, 0.0, 0, 0
    seconds, budget = request["seconds"], request["budget"]
    for given, output in files:
        if (job := posix.fork()) == 0:
            _become_test(request, ran, given, output)
            posix.closerange(lowest, highest + 1)
            return
        # A slow test starts again in the next batch, once the outputs before it are known to be right.
        code, took = _supervise(job, budget if ran else seconds)
        if code:
            code = 0 if ran and code == OUT_OF_TIME else code
            break
        ran, spent, size = ran + 1, spent + took, size + posix.lseek(output, 0, 2)
        if spent >= budget or size >= BATCH_BYTES:
            break
    _report(request, [output for _, output in files[:ran]])
    posix._exit(code)


def _report(request: dict[str, Any], files: list[int]) -> None:
    outputs = (posix.pread(file, min(posix.lseek(file, 0, 2), request["most"]), 0) for file in files)
    parts = [part for output in outputs for part in (len(output).to_bytes(8, "big"), output)]
    if 2 * sum(map(len, parts)) < request["room"]:
        print(len(files), b"".join(parts).hex(), flush=True)
        return
    with open(request["outputs"], "xb") as results:  # a pipe left there would block
        results.writelines(parts)
    print(len(files), flush=True)


def _warm_up() -> dict[str, Any]:
    """Do once what every test would, without running any of the program."""
    # Other processes of the same user can then neither trace this one, nor read its memory or open its files.
    if _set(_SET_DUMPABLE, 0) or _set(_SET_CHILD_SUBREAPER, 1):
        sys.exit("cannot hide the tests from the program")
    request: dict[str, Any] = _receive()
    if posix.access(request["outputs"], posix.F_OK):  # the last batch's; hundreds would fill the disk
        posix.unlink(request["outputs"])
    while posix.environ:
        posix.unsetenv(posix.environ.popitem()[0])
    getattr(sys, "set_int_max_str_digits", int)(0)
    builtins.exit = builtins.quit = sys.exit  # type: ignore[assignment]  # -S leaves them out
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD, _signal.SIGCONT])
    _make_stdin_seekable()  # before the preamble, which may keep it
    name = "__main__" if request["kind"] == "stdin" else "solution"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = "solution.py"
    _run_quietly(request["preamble"], vars(module))
    request["names"] = vars(module)
    request["code"] = compile(request["program"], "solution.py", "exec", dont_inherit=True)
    for name in request["modules"]:
        __import__(name)
    if request["kind"] == "call":
        import json

        request["from_json"], request["to_json"] = json.loads, json.JSONEncoder(default=_as_number).encode
    request["stdout"], request["exit_hooks"] = sys.stdout, atexit._ncallbacks()
    return request


def _make_stdin_seekable() -> None:
    """Open `sys.stdin` anew. A test's input is a file, but a stream that was opened on a pipe never seeks."""
    pipe = posix.dup(0)
    _silence(0)
    sys.stdin = sys.__stdin__ = open(0, errors=sys.stdin.errors, newline="\n", closefd=False)  # type: ignore[misc]
    posix.dup2(pipe, 0)
    posix.close(pipe)


def _run_quietly(source: str, names: dict[str, Any]) -> None:
    """Run code, and keep what it prints out of the report."""
    report = posix.dup(1)
    _silence(1)
    exec(source, names)
    sys.stdout.flush()
    posix.dup2(report, 1)
    posix.close(report)


def _set(option: int, value: int) -> int:
    return int(_ctypes.call_function(_PRCTL, (option, value, 0, 0, 0)))


def _set_limits() -> None:
    """Bound the files that tests write, and give them the deep stack that a contest's judge does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))
    most = resource.getrlimit(resource.RLIMIT_STACK)[1]
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK if most == resource.RLIM_INFINITY else min(most, _STACK), most))


def _nameless_file(request: dict[str, Any]) -> int:
    file = posix.open(request["folder"], posix.O_RDWR | posix.O_CREAT | posix.O_EXCL, 0o644)
    posix.unlink(request["folder"])
    return file


def _input_file(request: dict[str, Any], size: int) -> int:
    file, done = _nameless_file(request), 0
    while done < size:
        chunk = _exactly(min(size - done, _CHUNK))
        if posix.pwrite(file, chunk, done) < len(chunk):
            sys.exit("no room for the input")
        done += len(chunk)
    return file


def _receive() -> Any:
    return marshal.loads(_exactly(int.from_bytes(_exactly(8), "big")))


def _exactly(size: int) -> bytearray:
    """Read unbuffered, since what follows must not reach this process's memory yet."""
    data = bytearray()
    while len(data) < size:
        data += posix.read(0, min(size - len(data), _CHUNK)) or sys.exit("the request was cut short")
    return data


def _become_test(request: dict[str, Any], number: int, given: int, output: int) -> None:
    posix.setpgid(0, 0)
    posix.mkdir(folder := f"{request['folder']}-{number}")
    posix.chdir(folder)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"], request["seconds"] + 1))
    if request["kind"] != "check":
        posix.dup2(given, 0)
    posix.dup2(output, 1)


def _supervise(job: int, limit: float) -> tuple[int, float]:
    """Wait for a test, end all that it started, and return its exit code and the seconds that it took.

    The limit is on the CPU time of all its processes together, and apart from that, on time asleep. Waiting for a busy
    machine's CPU counts as neither.
    """
    status, ended, asleep, unaccounted, is_late = None, 0.0, 0.0, 0.0, False
    next_tick = time.monotonic() + _TICK
    _signal.sigtimedwait(_CHILD_ENDED, _TICK)
    while True:
        try:
            pid, ending, usage = posix.wait4(-1, posix.WNOHANG)
        except ChildProcessError:
            break
        if pid:
            ended += usage.ru_utime + usage.ru_stime
            status = ending if pid == job else status
        elif status is not None or is_late:
            _kill(-job, *_descendants())
            _signal.sigtimedwait(_CHILD_ENDED, _TICK)
        else:
            _signal.sigtimedwait(_CHILD_ENDED, max(0, next_tick - time.monotonic()))
        if time.monotonic() < next_tick:
            continue
        # A program that stopped this process has run unwatched. A `kill` from outside the sandbox has zeros here.
        if (resumed := _signal.sigtimedwait([_signal.SIGCONT], 0)) and (resumed.si_pid or resumed.si_code):
            is_late = True
        if status is None:
            next_tick, living = time.monotonic() + _TICK, _descendants()
            asleep += 0 if any(map(_is_running, living)) else _TICK
            # The kernel keeps no account of the children of a process that ignores SIGCHLD.
            unaccounted += _TICK * any(int(stat[30]) >> _signal.SIGCHLD - 1 & 1 for stat in living.values())
            running = sum(sum(map(int, stat[11:15])) for stat in living.values()) / posix.sysconf("SC_CLK_TCK")
            is_late = is_late or asleep >= limit or ended + running + unaccounted > limit
    assert status is not None
    if is_late or ended > limit or (posix.WIFSIGNALED(status) and posix.WTERMSIG(status) == _signal.SIGXCPU):
        return OUT_OF_TIME, limit
    return posix.WEXITSTATUS(status) if posix.WIFEXITED(status) else 128 + posix.WTERMSIG(status), ended + asleep


def _descendants() -> dict[int, list[bytes]]:
    """Read the status of every process below this one. Parents come first, so a child's time is not counted twice."""
    stats = {pid: _stat(f"/proc/{pid}") for pid in sorted(map(int, filter(str.isdigit, posix.listdir("/proc"))))}
    found: dict[int, list[bytes]] = {}
    parents = {posix.getpid()}
    while children := {pid: stat for pid, stat in stats.items() if stat and int(stat[1]) in parents}:
        found.update(children)
        parents = set(children)
    return found


def _stat(folder: str) -> list[bytes]:
    """Read the fields that follow a process's or thread's name, or none if it has gone."""
    try:
        with open(f"{folder}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2].split()
    except OSError:
        return []


def _is_running(pid: int) -> bool:
    try:
        threads = posix.listdir(f"/proc/{pid}/task")
    except OSError:
        return True
    return any(_stat(f"/proc/{pid}/task/{thread}")[:1] in ([b"R"], [b"D"]) for thread in threads)


def _kill(*targets: int) -> None:
    for target in targets:
        try:  # noqa: SIM105
            posix.kill(target, _signal.SIGKILL)
        except OSError:
            pass


def _run_script(request: dict[str, Any]) -> None:
    _set(_SET_DUMPABLE, 1)
    try:
        exec(request["code"], request["names"])
    except SystemExit as ending:
        if ending.code is not None and ending.code != 0:
            raise
    _exit_if_tidy(request)
    gc.unfreeze()  # so that the program's objects are finalized as they are in a script


def _run_call(request: dict[str, Any]) -> None:
    _set(_SET_DUMPABLE, 1)
    arguments, output = sys.stdin.buffer.read(), posix.dup(1)
    _silence(0, 1)
    unwritten = request["to_json"](_function(request)(*request["from_json"](arguments.decode()))).encode()
    while unwritten:
        unwritten = unwritten[posix.write(output, unwritten) :]
    posix._exit(0)


def _exit_if_tidy(request: dict[str, Any]) -> None:
    """Skip the interpreter's shutdown, which takes longer than most tests, where the program could not tell."""
    if _thread._count() or atexit._ncallbacks() != request["exit_hooks"] or sys.stdout is not request["stdout"]:
        return
    for kind in set(map(type, gc.get_objects())):
        if hasattr(kind, "__del__"):
            return
    if not sys.stdout.closed:
        sys.stdout.flush()
    posix._exit(0)


def _run_check(request: dict[str, Any]) -> None:
    """The program gets a process of its own, forked before the check is read. Only plain data comes back from it."""
    import ast
    import pickle
    import random

    calls, results = posix.pipe(), posix.pipe()
    if posix.fork() == 0:
        posix.close(calls[1])
        posix.close(results[0])
        _silence(0, 1)
        _serve(request, open(calls[0], "rb"), open(results[1], "wb"))
    posix.close(calls[0])
    posix.close(results[1])
    check = ast.parse(_receive())
    for node in ast.walk(check):  # now, before the program could change a module's file
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            exec(compile(ast.Module([node], []), "check.py", "exec"), {})

    class DataOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _PLAIN_KINDS[f"{module}.{name}"]

    to_program, from_program = open(calls[1], "wb"), open(results[0], "rb")

    def candidate(*arguments: object, **named: object) -> object:
        try:
            pickle.dump((arguments, named), to_program)
            to_program.flush()
            raised, value = DataOnly(from_program).load()
        except BaseException:
            posix._exit(1)  # a check may catch exceptions
        if raised:
            raise _exception(raised)
        return value

    names: dict[str, Any] = {"__name__": "check"}
    exec(request["preamble"], names)
    names[request["function"]] = candidate
    random.seed(0)
    exec(compile(check, "check.py", "exec"), names)
    names["check"](candidate)
    posix._exit(0)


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
        posix._exit(1)


def _plain(value: Any) -> Any:
    """A Counter as a dict, a named tuple as a tuple, a Fraction as a float, and so on."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset, deque):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if type(value).__name__ == "Match":  # of a regular expression: true, and equal to nothing
        return object()
    if hasattr(value, "__next__"):
        return iter([_plain(item) for item in value])
    return _as_number(value)


def _as_number(value: Any) -> Any:
    if type(value).__name__ in ("Fraction", "Decimal"):
        return int(value) if value == int(value) else float(value)
    return value


def _function(request: dict[str, Any]) -> Any:
    names, name = request["names"], request["function"]
    exec(request["code"], names)
    return getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]


def _silence(*streams: int) -> None:
    nowhere = posix.open("/dev/null", posix.O_RDWR)
    for stream in streams:
        posix.dup2(nowhere, stream)
    posix.close(nowhere)


def main() -> None:
    request, errors = _warm_up(), posix.dup(2)
    _silence(2)  # of all that a test says there, only the error that ends it is worth the worker's time
    try:
        serve_tests(request)
        {"stdin": _run_script, "call": _run_call, "check": _run_check}[request["kind"]](request)
    except BaseException:
        posix.dup2(errors, 2)
        raise


if __name__ == "__main__":
    _kept = sys.modules["__main__"]  # a program takes its place
    main()
