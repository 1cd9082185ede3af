"""Tells an answer that is worked out from one that leaves the work to the grader, though its value is right."""

import math
import re
from collections import Counter
from collections.abc import Callable

from envserver.tasksets._answers import latex

_OPERATION = re.compile(r"(?<=[\\{])b?(sum|prod|int|lim|gcd|lcm|det|max|min|mod|lfloor|lceil)(?![a-z])")
_TERM = re.compile(
    r"\\(?:[dt]?frac|cdot|times|div|circ|[a-z]*matrix|begin|end)(?![a-z])|(\\[A-Za-z]+|[\d.]+|[A-Za-z^!])"
)
_NUMERAL = re.compile(r"-?(?:[\d., ]+|(?:\d+ ?)?(?:\\frac\{-?(\d+)\}\{(\d+)\}|(\d+)/(\d+)))(?:\\%|\^\{?\\circ\}?)?")
_PLAIN_FORMULA = re.compile(r"(?:[-+*/^!().\d ]|\b[a-z]\b|(?<=\d)[a-z]\b){3,}")
_SPARE_TERMS = 3
"""Another way to write a finished answer may be this much longer, as 1/2 + x/2 is than (1 + x)/2."""


def is_unfinished(answer: str, gold: str, problem: str, is_gold: Callable[[str], bool]) -> bool:
    """Whether a right answer is a sum or a limit, a long calculation, or the problem's own formula in any disguise."""
    result, wanted = _result(answer), _result(gold)
    if _OPERATION.search(re.sub(r"_\{[^{}]*\}", "", result)) and not _OPERATION.search(gold):
        return True
    ours, theirs = _terms(result), _terms(wanted)
    if _is_numeral(result) or ours == theirs:
        return False
    excess = ours.total() - theirs.total()
    if _is_numeral(wanted) and excess > 2 * _SPARE_TERMS and len(result) > len(wanted):
        return True
    for formula in _formulas(problem):
        given = _terms(formula)
        is_no_shorter = 0 < given.total() <= ours.total() and latex.letters(formula) <= latex.letters(answer)
        is_like_gold = excess <= _SPARE_TERMS and _distance(ours, theirs) < _distance(ours, given)
        if is_no_shorter and not is_like_gold and is_gold(formula):
            return True
    return False


def _result(answer: str) -> str:
    """Return what follows the last `=`, without its unit."""
    return latex.without_short_unit(latex.without_unit(re.split(r"=(?![^{}]*\})", answer)[-1].strip()), "")


def _is_numeral(text: str) -> bool:
    """Whether it is a decimal, or a fraction in its lowest terms."""
    if not (numeral := _NUMERAL.fullmatch(_braced(text))):
        return False
    parts = [int(part) for part in numeral.groups() if part]
    return not parts or math.gcd(*parts) == 1


def _braced(text: str) -> str:
    return re.sub(
        r"\\frac ?(\d|\{\d+\}) ?(\d|\{\d+\})", lambda f: rf"\frac{{{f[1].strip('{}')}}}{{{f[2].strip('{}')}}}", text
    )


def _terms(formula: str) -> Counter[str]:
    """Count a formula's numbers, letters and functions, whatever their order."""
    return Counter(filter(None, _TERM.findall(_braced(formula))))


def _distance(one: Counter[str], other: Counter[str]) -> int:
    return (one - other).total() + (other - one).total()


def _formulas(problem: str) -> list[str]:
    """List the problem's formulas, in LaTeX or in plain text, and the sides of its equations."""
    written = [*latex.formulas(problem), *_PLAIN_FORMULA.findall(latex.without_formulas(problem))]
    whole = [latex.plain_notation(formula.strip(" .,?")) for formula in written]
    return list(dict.fromkeys(part.strip() for formula in whole for part in (formula, *formula.split("="))))
