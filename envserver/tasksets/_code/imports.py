"""Decides which modules are imported once, before a program's tests are forked."""

import functools
import re

_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys"
CONTEST_IMPORTS = "\n".join(
    [
        *(f"from {name} import *" for name in (*_MODULES.split(), "json", "builtins", "typing")),
        *(f"import {name}" for name in (*_MODULES.split(), "json")),
        "sys.setrecursionlimit(50000)",
    ]
)
"""What LeetCode and LiveCodeBench give a program unasked."""

_SLOW_TO_IMPORT = ("string", "re", "datetime", "copy", "random", "statistics", "json", "typing")
_MAY_USE_ANY = re.compile(r"\b(?:eval|exec|globals|locals|vars|dir|modules|__globals__|abc)\b")
"""Signs that a program uses more than it names. `collections.abc` is there only once `typing` has imported it."""
_SAFE_TO_PRELOAD = {
    *("array", "bisect", "collections", "copy", "dataclasses", "datetime", "decimal", "enum", "fractions", "functools"),
    *("heapq", "itertools", "json", "math", "operator", "os", "queue", "random", "re", "statistics", "string"),
    *("threading", "typing"),
}
_IMPORT = re.compile(r"^[ \t]*+(?:from (\w++)|import ([\w, ]++))", re.MULTILINE)
_WORD = re.compile(r"(?<!\w)(?<![\w)\]]\.)\w++")
"""One that is not an attribute."""


def contest_imports_for(program: str) -> str:
    """Return CONTEST_IMPORTS without the slow modules that give the program no name. Together they take 30 ms."""
    if _MAY_USE_ANY.search(program):
        return CONTEST_IMPORTS
    words = set(_WORD.findall(program))
    unused = {name for name in _SLOW_TO_IMPORT if words.isdisjoint(_names_from(name))}
    return "\n".join(line for line in CONTEST_IMPORTS.split("\n") if unused.isdisjoint(line.split()))


def modules_to_preload(program: str) -> list[str]:
    """List the common modules that the program imports, even inside a function."""
    named = {name for match in _IMPORT.findall(program) for name in re.findall(r"\w+", " ".join(match))}
    return sorted(named & _SAFE_TO_PRELOAD)


@functools.cache
def _names_from(module: str) -> frozenset[str]:
    return frozenset((module, *__import__(module).__all__))
