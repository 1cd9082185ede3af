"""Wraps Reasoning Gym's generators, and replaces those of its scorers that are unsafe or mistaken."""

import ast
import dataclasses
import io
import json
import math
import operator
import random
import re
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from difflib import get_close_matches
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter

from envserver import ConfigError, missing_extra

try:
    from reasoning_gym.factory import DATASETS, create_dataset
except ModuleNotFoundError:
    raise missing_extra("generating Reasoning Gym's puzzles", "reasoning-gym") from None

Entry = dict[str, Any]

_REFUSED = {
    "composite": "--taskset.generators mixes several",
    "propositional_logic": "repeating a premise earns full marks",
}
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_FORMULA = re.compile(
    r"(?:[\d ()*/+-]|\.(?=\d)|(?:a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|Abs|pi|[A-Za-z])(?![A-Za-z]))++",
    re.ASCII,
)
_SYMBOLIC = ("intermediate_integration", "polynomial_multiplication", "simple_integration")


class Generator:
    def __init__(self, name: str, options: Mapping[str, Any], seed: int, size: int) -> None:
        if name in _REFUSED:
            raise ConfigError(f"--taskset.generators: {name} is not offered, because {_REFUSED[name]}")
        if name not in DATASETS:
            close = get_close_matches(name, DATASETS, n=1, cutoff=0)
            raise ConfigError(f"--taskset.generators: there is no {name!r}; did you mean {close[0]!r}?")
        self._name, self._seed = name, seed
        try:
            self._dataset = create_dataset(name, seed=seed, size=size, **_typed(options, DATASETS[name][1]))
        except (ValueError, AssertionError) as error:
            raise ConfigError(f"--taskset.options.{name}: {' '.join(str(error).split())}") from None

    def entry(self, index: int) -> Entry:
        before = random.getstate()
        random.seed(self._seed + index)  # list_functions draws from the process's generator
        try:
            with redirect_stdout(io.StringIO()):
                return dict(self._dataset[index])
        finally:
            random.setstate(before)

    def is_right(self, answer: str, entry: Entry) -> bool:
        """Return True only for a fully right answer. The library's partial scores are mostly above 0 for any text."""
        if entry["answer"] is not None and _layout_free(answer) == _layout_free(str(entry["answer"])):
            return True
        if self._name in _SYMBOLIC:  # SymPy evaluates the text as Python, where `integrate(...)` would also do
            answer = answer.replace("^", "**")
            if not _FORMULA.fullmatch(answer):
                return False
        try:
            if verdict := _VERDICTS.get(self._name):
                return verdict(answer, entry)
            with redirect_stdout(io.StringIO()):  # some print the answer
                return bool(self._dataset.score_answer(answer, entry) >= 1)
        except Exception:  # many scorers raise on an answer in the wrong form
            return False


def _typed(options: Mapping[str, Any], config: type) -> dict[str, Any]:
    """Convert options to the types of a generator's fields, since flags give only text."""
    types: dict[str, Any] = {
        field.name: field.type for field in dataclasses.fields(config) if field.name not in ("seed", "size")
    }
    typed = {}
    for flag, value in options.items():
        if (name := flag.replace("-", "_")) not in types:
            raise ValueError(f"unknown option {flag!r}; choose from: {', '.join(types)}")
        is_list = isinstance(value, str) and value.startswith("[")
        typed[name] = TypeAdapter(types[name]).validate_python(json.loads(value) if is_list else value)
    return typed


def _layout_free(text: str) -> list[list[str]]:
    if text.lower() in ("true", "false", "yes", "no"):
        text = text.lower()
    return [line.split() for line in text.splitlines() if line.strip()]


def _makes(answer: str, numbers: list[int], target: int) -> bool:
    """Return True if the expression makes exactly `target` with the four operations, using each number once."""
    used = []

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                used.append(number)
                return Fraction(number)
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError("not arithmetic")

    text = answer.replace("\u00d7", "*").replace("\u00f7", "/").removesuffix(str(target) if "=" in answer else "")
    return value(ast.parse(text.rstrip("= "), mode="eval").body) == target and sorted(used) == sorted(numbers)


def _numbers(text: str) -> list[float]:
    return [float(number.strip(" '\"")) for number in text.strip("[]").split(",")]


def _same_complex(answer: str, entry: Entry) -> bool:
    return abs(complex(answer.replace(" ", "").replace("i", "j")) - complex(*entry["metadata"]["result"])) < 1e-9


def _same_number(answer: str, entry: Entry) -> bool:
    return bool(float(answer.replace(",", "")) == entry["metadata"]["solution"])


def _same_probability(answer: str, entry: Entry) -> bool:
    given, gold = float(Fraction(answer)), float(Fraction(entry["answer"]))
    return math.isclose(given, gold, rel_tol=0.01) and abs(given - gold) <= 1e-4


def _reference_alone(answer: str, entry: Entry) -> bool:
    """Reject the answer: only the reference is right, and `is_right` has already compared the two."""
    return False


_VERDICTS: dict[str, Callable[[str, Entry], bool]] = {
    # These scorers run the answer as Python. puzzle24's also takes any four numbers.
    "binary_matrix": _reference_alone,
    "countdown": lambda answer, entry: _makes(answer, entry["metadata"]["numbers"], entry["metadata"]["target"]),
    "n_queens": lambda answer, entry: _layout_free(answer) in map(_layout_free, entry["metadata"]["valid_answers"]),
    "puzzle24": lambda answer, entry: _makes(answer, entry["metadata"]["numbers"], 24),
    "spiral_matrix": lambda answer, entry: answer.split() == entry["answer"].split(),
    "string_insertion": _reference_alone,
    # These give full marks to a wrong answer.
    "coin_flip": _same_probability,  # any first digits of the right one, such as 0
    "complex_arithmetic": _same_complex,  # nan
    "game_of_life_halting": _reference_alone,  # any text
    "number_format": _same_number,  # a near one
    "number_sorting": lambda answer, entry: _numbers(answer) == _numbers(entry["answer"]),  # NaN, or numbers 1 away
    "spell_backward": lambda answer, entry: answer.lower() == entry["answer"].lower(),  # the word, and then anything
}
