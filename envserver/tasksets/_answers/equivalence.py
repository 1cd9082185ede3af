"""Decides whether two mathematical answers are the same. It can take any time, so call it from a plain reward."""

import functools
import logging
import re
from typing import Any

from envserver import missing_extra
from envserver.tasksets._answers import latex
from envserver.tasksets._answers.reader import Form, boxed, final_answers
from envserver.tasksets._answers.unfinished import is_unfinished

try:
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import verify
except ModuleNotFoundError:
    raise missing_extra("grading mathematics", "math") from None

_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_CLOCK = re.compile(r"0?(\d|1\d|2[0-4]):([0-5]\d)(?: ?(?:\\[a-z]+\{ ?)?([ap])\.? ?m\.? ?\}?)?", re.IGNORECASE)
_BASE = re.compile(r"([\dA-F]+)_\{?(\d+)\}?")
_ARITHMETIC = re.compile(r"(?=.*\d)(?:[-+*/^(){}.\d ]|\\(?:frac|sqrt|cdot|times|pi))+")
_DIGITS = 100
_MOST_PARSED_AT_START_UP = 500


def warm_up() -> None:
    """The parser builds its tables as it goes. Doing that before the graders are forked does it once for all."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-out is off
    is_correct(r"\boxed{(\frac{\sqrt{8}}{2}, (x+1)^2)}", r"(\sqrt2, x^2+2x+1)")
    is_correct(r"\boxed{2.5\pi}", r"-\frac{1}{3}")


def is_correct(reply: str, gold: str, problem: str = "", form: Form | None = None) -> bool:
    """Whether each of the reply's final answers is the gold one, or together they are the list that it asks for."""
    check_gold(gold)
    gold = _plain_gold(gold)
    if gold.count("=") == 1 and not latex.is_name(left := gold.partition("=")[0]) and latex.asks_for(problem, left):
        gold = gold.partition("=")[2].strip()  # `x + y = 3` answers "find x + y"
    final = final_answers(reply, form)
    if len(final) == 1 and "," in gold and "," not in final[0] and final == (boxes := boxed(reply))[-1:]:
        final = boxes  # a list's items may be boxed far apart
    if len(final) > 1 and not re.search("[A-E]", gold):  # the letter of the option that it has just given
        final = [answer for answer in final if not re.fullmatch(r"[*(]*[A-E][*)]*", answer)]
    answers = [_plain_answer(answer, gold) for answer in final]
    if not answers or not all(answers):
        return False
    if any(latex.is_unsolved(answer, gold, problem) or _contradicts_itself(answer, gold) for answer in answers):
        return False
    if not all(_same(gold, answer) or _same_measurement(gold, answer, problem) for answer in answers):
        answers = [", ".join(map(latex.without_unit, answers))]
        if len(final) == 1 or not _same(gold, answers[0]):
            return False
    return not all(is_unfinished(answer, gold, problem, functools.partial(_same, gold)) for answer in answers)


def check_gold(gold: str) -> None:
    """Raise ValueError for a gold answer that no reply could be compared with."""
    if not (plain := _plain_gold(gold)):
        raise ValueError("the gold answer is empty")
    if latex.words(plain) or _CLOCK.fullmatch(plain) or _BASE.fullmatch(plain):
        return
    try:
        _parse(latex.without_unit(plain), _tells_case(plain))
    except Exception:
        raise ValueError(f"the gold answer {gold[:80]!r} cannot be parsed") from None


class GoldChecker:
    """Checks a data set's gold answers at start-up, within a few seconds, though parsing one takes milliseconds.

    Answers that differ only in their digits have one shape, and one of them that parses stands for the rest.
    """

    def __init__(self) -> None:
        self._good_shapes: set[str] = set()
        self._parsed = 0

    def __call__(self, gold: str) -> None:
        shape = re.sub(r"(?<![,\d])\d+", "1", gold)
        if not gold or (shape not in self._good_shapes and self._parsed < _MOST_PARSED_AT_START_UP):
            self._parsed += 1
            check_gold(gold)
            self._good_shapes.add(shape)


@functools.lru_cache(maxsize=16)
def _plain_gold(gold: str) -> str:
    """Normalise a gold answer, which may be a whole solution that boxes it."""
    return latex.plain_notation(", ".join(dict.fromkeys(boxed(gold))) or gold)


def _plain_answer(answer: str, gold: str) -> str:
    if latex.plain_notation(answer) == gold:
        return gold
    plain = latex.plain_notation(latex.formula_in(answer))
    if re.fullmatch(r"\(?[A-E]\)?", latex.bare_words(gold).upper()):
        return plain
    return latex.without_option_letter(plain)


def _contradicts_itself(answer: str, gold: str) -> bool:
    """Whether it equates different numbers, as `x = 3 = 5` does. The library would read the last alone."""
    for item in latex.items(answer) if "=" in answer and answer != gold else ():
        sides = [side.strip() for side in item.split("=") if _ARITHMETIC.fullmatch(side)]
        if not all(_same(sides[-1], side) for side in sides[:-1]):
            return True
    return False


def _same_measurement(gold: str, answer: str, problem: str) -> bool:
    numbers = latex.without_short_unit(gold, problem), latex.without_short_unit(answer, problem)
    return numbers != (gold, answer) and _same(*numbers)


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
        if (
            gold.count("=") == 1
            and not re.search(r"[<>,]|!=|\\[lg]e", gold)
            and not latex.is_name(gold.partition("=")[0])
        ):
            return _same_equation(gold, answer)
        return any(_same_value(*pair) for pair in _percent_readings(gold, answer))
    except Exception:  # the gold answer is known to parse, so it is the reply that makes no sense
        return False


def _same_equation(gold: str, answer: str) -> bool:
    """Compare with an equation that does more than name a value. The library would take its right side alone."""
    left, right = (side.strip() for side in gold.split("="))
    if _same_value(left, right):  # to the library, all identities are the same equation
        return all(_same_value(right, side.strip()) for side in answer.split("="))
    return "=" in answer and _same_value(gold, answer)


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
    """Compare two numbers exactly. The library rounds to six decimal places, which makes all small ones equal."""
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
    """Whether letter case matters, which it does only if the gold answer uses both, as `R - r` does."""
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
