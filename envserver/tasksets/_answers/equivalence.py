"""Decides whether two mathematical answers are the same. It can take any time, so call it from a plain reward."""

import functools
import logging
import re
from typing import Any

from envserver import missing_extra
from envserver.tasksets._answers import latex

try:
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import verify
except ModuleNotFoundError:
    raise missing_extra("grading mathematics", "math") from None

_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_CLOCK = re.compile(r"0?(\d|1\d|2[0-4]):([0-5]\d)(?: ?(?:\\[a-z]+\{ ?)?([ap])\.? ?m\.? ?\}?)?", re.IGNORECASE)
_BASE = re.compile(r"([\dA-F]+)_\{?(\d+)\}?")
_DIGITS = 100


def warm_up() -> None:
    """The parser builds its tables as it goes. Doing that before the graders are forked does it once for all."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-out is off
    is_correct(r"\boxed{(\frac{\sqrt{8}}{2}, (x+1)^2)}", r"(\sqrt2, x^2+2x+1)")
    is_correct(r"\boxed{2.5\pi}", r"-\frac{1}{3}")


def is_correct(reply: str, gold: str, problem: str = "") -> bool:
    """Every answer that the reply states is the gold one, or together they are the list that it asks for."""
    gold = latex.plain_notation(gold)
    _check_readable(gold)
    answers = [latex.plain_notation(answer) for answer in latex.answers_in(reply)]
    if not answers or not all(answers) or all(latex.is_undone(answer, gold, problem) for answer in answers):
        return False
    if any(latex.is_unsolved(answer, gold, problem) for answer in answers):
        return False
    if all(_same(gold, answer) or _same_measurement(gold, answer, problem) for answer in answers):
        return True
    return len(answers) > 1 and _same(gold, ", ".join(map(latex.without_unit, answers)))


def _same_measurement(gold: str, answer: str, problem: str) -> bool:
    numbers = latex.without_short_unit(gold, problem), latex.without_short_unit(answer, problem)
    return numbers != (gold, answer) and _same(*numbers)


def _check_readable(gold: str) -> None:
    if not (latex.words(gold) or _CLOCK.fullmatch(gold) or _BASE.fullmatch(gold)):
        try:
            _parse(latex.without_unit(gold), _tells_case(gold))
        except Exception:
            raise ValueError(f"the gold answer {gold[:80]!r} cannot be parsed") from None


def _same(gold: str, answer: str) -> bool:
    if answer == gold:
        return True
    if latex.words(gold) or latex.words(answer):
        return latex.bare_words(gold) == latex.bare_words(answer)
    if (due := _CLOCK.fullmatch(gold)) and (time := _CLOCK.fullmatch(answer)):
        return due.group(1, 2) == time.group(1, 2) and (not (due[3] and time[3]) or due[3].lower() == time[3].lower())
    gold, answer = latex.without_unit(gold), latex.without_unit(answer)
    if numeral := _BASE.fullmatch(gold):  # the question names the base, so the answer may leave it out
        written = re.sub(r"[ (){}]", "", answer).lstrip("0")
        return written in (numeral[1].lstrip("0"), f"{numeral[1].lstrip('0')}_{numeral[2]}")
    if gold.startswith(("(", "[")) and re.fullmatch(r"\\\{[^|:(\[]*,[^|:(\[]*\\\}", answer):
        return False  # a set is neither a point nor an interval
    if gold.startswith("("):
        answer = latex.in_axis_order(answer)
    if _BASE.fullmatch(answer):
        return answer.partition("_")[0] == gold
    try:
        return any(_same_value(*pair) for pair in _percent_readings(gold, answer))
    except Exception:  # the gold answer is known to parse, so it is the reply that makes no sense
        return False


def _percent_readings(gold: str, answer: str) -> list[tuple[str, str]]:
    """`25%` is either 25 or 1/4, when the other answer has no sign."""
    bare = gold.removesuffix(r"\%").strip(), answer.removesuffix(r"\%").strip()
    if gold.endswith(r"\%") == answer.endswith(r"\%"):
        return [bare]
    return [bare, (f"({bare[0]})/100", answer) if gold.endswith(r"\%") else (gold, f"({bare[1]})/100")]


def _same_value(gold: str, answer: str) -> bool:
    expected, given = _parse(gold, _tells_case(gold)), _parse(answer, _tells_case(gold))
    numbers = _number(expected), _number(given)
    if numbers[0] is None or numbers[1] is None:
        return bool(
            verify(expected, given, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None)
        )
    for text, rounded, exact in ((answer, numbers[1], numbers[0]), (gold, numbers[0], numbers[1])):
        if latex.is_approximation(text) and not _has_decimal(exact):
            return bool(abs(exact - rounded).evalf(_DIGITS) < sympy.Rational(1, 10 ** len(text.partition(".")[2])))
    return _same_number(*numbers)


def _same_number(expected: Any, given: Any) -> bool:
    """The library rounds to six decimal places, which makes all small numbers equal."""
    if expected == given or (expected.is_Rational and given.is_Rational) or not expected.is_finite:
        return bool(expected == given)
    difference = expected - given
    if abs(difference.evalf(30)) > abs(expected.evalf(30)) * 1e-20 + (expected == 0) * 1e-20:
        return False
    return difference.equals(0) is True


def _has_decimal(number: Any) -> bool:
    return bool(number.is_Rational and pow(10, number.q.bit_length(), number.q) == 0)


def _number(parsed: Any) -> Any:
    """The exact value of a number. None for anything else."""
    if not isinstance(parsed, sympy.Expr) or parsed.is_Matrix or {s.name for s in parsed.free_symbols} - {"i"}:
        return None
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in parsed.atoms(sympy.Float)}
    return parsed.xreplace(exact | dict.fromkeys(parsed.free_symbols, sympy.I)).doit()


def _tells_case(gold: str) -> bool:
    """Letter case is forgiven, unless the answer uses both, as `R - r` does."""
    letters = set(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", gold)))
    return any(letter.swapcase() in letters for letter in letters)


@functools.lru_cache(maxsize=1024)
def _parse(answer: str, tell_case: bool) -> Any:
    if re.fullmatch(r"-?[0-9]+", answer):  # most answers, and the parser takes milliseconds
        return sympy.Integer(int(answer))
    if re.search(r"(?<![\w^_}])\d+ \d+(?![\d/])", formula := latex.exact_numbers(answer)):
        raise ValueError("numbers side by side are a list, not a product")
    conversion = ConversionConfig(lowercase_symbols=not tell_case)
    return latex2sympy(formula, normalization_config=_NORMALIZATION, conversion_config=conversion)
