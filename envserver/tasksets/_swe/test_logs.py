"""Reads each test's outcome from a test runner's log, in linear time: the agent's code can write to that log."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

Outcome = Literal["passed", "failed", "skipped", "xfailed"]
Parser = Callable[[list[str]], Iterator[tuple[str, Outcome]]]

_COLOR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_PYTEST: dict[str, Outcome] = {
    "PASSED": "passed",
    "XFAIL": "xfailed",
    "FAILED": "failed",
    "ERROR": "failed",
    "SKIPPED": "skipped",
}
_BEFORE_A_TEST = "Applying sites.0002_alter_domain_unique..."  # shares its line, in django__django-7188
_VERSION_TEST = "--version is equivalent to version"  # its output breaks its line
_UNITTEST: dict[str, Outcome] = {"ok": "passed", "OK": "passed", "FAIL": "failed", "ERROR": "failed"}
_SYMPY: dict[str, Outcome] = {"ok": "passed", "F": "failed", "E": "failed"}


def without_color(text: str) -> str:
    return _COLOR.sub("", text)


def pytest_outcomes(lines: list[str]) -> Iterator[tuple[str, Outcome]]:
    """Yield (test, outcome) from the output of `pytest -rA`, or of `-v` in old versions."""
    for line in lines:
        words = line.split()
        if len(words) < 2:
            continue
        if words[0] in _PYTEST:
            yield from ((name, _PYTEST[words[0]]) for name in spellings(line.split(maxsplit=1)[1].rstrip()))
        elif words[-1] in _PYTEST:
            yield " ".join(words[:-1]), _PYTEST[words[-1]]
        elif words[1] in _PYTEST:
            yield words[0], _PYTEST[words[1]]


def spellings(test: str) -> set[str]:
    """List the names that data sets have for a test: whole, cut at a space, or with its parameters shortened."""
    word = test.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3").partition(" ")[0]
    names = {test, " ".join(test.split()), test.partition(" - ")[0], test.partition(" ")[0], word}
    if "] - " in test:
        names.add(test.partition("] - ")[0] + "]")
    function, is_path, path = word.partition("[/")
    if is_path and not path.startswith("/") and "*" not in path:
        names.add(f"{function}[/{path.rpartition('/')[2]}")
    return names


def django_outcomes(lines: list[str]) -> Iterator[tuple[str, Outcome]]:
    """A test is named by its docstring's first line if it has one. What it prints comes before its outcome."""
    test = None
    for line in map(str.strip, lines):
        line = line.removeprefix(_BEFORE_A_TEST).lstrip()
        if _VERSION_TEST in line:
            yield _VERSION_TEST, "passed"
        # The dots may come twice: in a docstring, or after a test whose subTest failed, which gets no outcome.
        name, dots, ending = f"{line} ".rpartition(" ... ")
        if dots:
            test, skipped, _ = line.partition(" ... skipped")
            outcome: Outcome | None = "skipped" if skipped else _UNITTEST.get(ending.strip())
            if outcome:
                yield test if skipped else name, outcome
            test = None if outcome else f"{line} ".partition(" ... ")[0]
        elif line.startswith(("FAIL: ", "ERROR: ")):
            failed = line.partition(" ")[2]
            yield from ((each, "failed") for each in {failed, "".join(failed.partition(")")[:2])})
        elif test and line in _UNITTEST:
            yield test, _UNITTEST[line]
            test = None
        elif test and line.startswith("ok"):  # with other output on its line
            yield test, "passed"


def sympy_outcomes(lines: list[str]) -> Iterator[tuple[str, Outcome]]:
    for words in map(str.split, lines):
        if words[-1:] in (["[OK]"], ["[FAIL]"]):  # a file's verdict, after its last test
            words.pop()
        if len(words) > 1 and words[0].startswith("test_") and words[-1] in _SYMPY:
            yield words[0], _SYMPY[words[-1]]
