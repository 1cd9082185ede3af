"""Whether a program's output is the expected one. This runs in the worker, never in the sandbox."""

import contextlib
import json
import math
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]{1,3})?")
"""No leading zero: 011 is a string of digits."""
_FLOAT_NOISE = Decimal("1e-14")
_HALF = Decimal("0.5")
_FEWEST_PLACES = 9
"""A number with fewer decimal places is taken to be rounded because the problem says so."""


def same_text(given: bytes, expected: str, tolerance: float) -> bool:
    """Line by line, without the space around each. A line of numbers is compared by value."""
    text = given.decode(errors="replace").strip()
    if text == expected.strip():
        return True
    ours, theirs = _lines(text), _lines(expected)
    return len(ours) == len(theirs) and all(
        line == wanted or _same_numbers(line.split(), wanted.split(), tolerance)
        for line, wanted in zip(ours, theirs, strict=True)
    )


def same_json(given: bytes, expected: str, tolerance: float) -> bool:
    with contextlib.suppress(ValueError, RecursionError):  # the usual case, with no walk through the values
        if given == expected.encode() or json.loads(given) == json.loads(expected):
            return True
    wanted = json.loads(expected, parse_int=Decimal)  # int() refuses a long number
    try:
        return _same_value(json.loads(given, parse_int=Decimal), wanted, tolerance)
    except (ValueError, RecursionError):
        return False


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().split("\n")]


def _same_numbers(given: list[str], expected: list[str], tolerance: float) -> bool:
    """With a tolerance, a line with a decimal may also hold words, as in `Case #1: 0.5`."""
    allows_words = tolerance and any("." in wanted and _NUMBER.fullmatch(wanted) for wanted in expected)
    return len(given) == len(expected) and all(
        (allows_words and word == wanted)
        or (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(wanted) and _same_number(word, wanted, tolerance))
        for word, wanted in zip(given, expected, strict=True)
    )


def _same_number(word: str, wanted: str, tolerance: float) -> bool:
    if tolerance and "." in wanted:
        return math.isclose(float(word), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
    return Decimal(word) == Decimal(wanted) or ("." in wanted and _same_float(Decimal(word), Decimal(wanted)))


def _same_float(given: Decimal, wanted: Decimal) -> bool:
    """Whether two decimals are one float printed in two ways: they differ by its noise, or one is the other rounded."""
    if not (math.isfinite(given) and math.isfinite(wanted)):  # a million digits would overflow even a Decimal
        return False
    difference = abs(given - wanted)
    places = -max(int(given.as_tuple().exponent), int(wanted.as_tuple().exponent))
    is_rounded = places >= _FEWEST_PLACES and wanted != 0 and 2 * difference <= Decimal(10) ** -places
    return is_rounded or (difference < _HALF and difference <= _FLOAT_NOISE * abs(wanted))


def _same_value(given: Any, wanted: Any, tolerance: float) -> bool:
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(
            _same_value(item, other, tolerance) for item, other in zip(given, wanted, strict=True)
        )
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_same_value(given[key], wanted[key], tolerance) for key in wanted)
    if isinstance(given, float | Decimal) and isinstance(wanted, float):
        is_close = math.isclose(given, wanted, rel_tol=tolerance, abs_tol=tolerance)
        return is_close or _same_float(Decimal(str(given)), Decimal(str(wanted)))
    return bool(given == wanted)
