"""Rewrites an answer into LaTeX that the parser reads as a person would.

Left to itself, it takes `2t` for 2 (tonnes), `2(3)` for the mixed number 5, and `\\mathrm{e}` for a unit.
"""

import re
from collections.abc import Callable
from fractions import Fraction

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "²": "^2", "³": "^3", "°": r"^\circ ", "π": r"\pi "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∞": r"\infty ", "\u222a": r"\cup ", "√": r"\sqrt"}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "∅": r"\emptyset "}
    | dict.fromkeys("`€£¥₹", "")
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*"
_CHANGES_VALUE = r"(?:hundred|thousand|(?:m|b|tr)illion)(?:th)?s?|tenths|thirds|halves|squared|cubed|factorial|pi"
_NOT_A_UNIT = re.compile(rf"(?i)\b(?:or|not|is|and|maybe|plus|minus|more|less|least|most|{_CHANGES_VALUE})\b")
_UNIT = re.compile(
    rf"(?<=\S)(?:\s*{_TEXT}\{{(?:[A-Za-z ./]|\\cdot|(?<=[A-Za-z])\^(?:\{{-?[123]\}}|[23]))*\}}(?:\^\{{?-?[123]\}}?)?"
    r"|(?<=[\d}])(?: (?:[ckm]m|kg|ft|sq|mph|deg|[a-z]{4,}))+(?:\^[23])?)$"
)
_SHORT_UNIT = r"(?: [mgshlL]| ?(?:[ckm]m|[km]g|m[lL]|ft|in|yd|mi|oz|lbs?|sec|min|hrs?))(?:/(?:s|h|hr|min))?(?:\^[23])?"
_MEASUREMENT = re.compile(rf"((?:[a-z] ?= ?)?(?:[-\d.,/{{}} ]|\\frac|\\sqrt|\\pi)+?)({_SHORT_UNIT})")
_BETWEEN_ITEMS = re.compile(rf"[,;](?![^()]*\))(?![^{{}}]*\}})|{_TEXT}\{{ ?(?:or|and) ?\}}| (?:or|and) ")
_SPAN = re.compile(r"\$\$(.+?)\$\$|\$((?:\\\$|[^$])+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]|\*\*(.+?)\*\*", re.DOTALL)
_DOUBT = re.compile(
    r"(?i)\b(?:not|maybe|either)\b|\d"
    r"|\b(?:than|at least|at most|up to|over|under|above|below|negative|minus|twice|half of) \0"
    rf"|\0,? (?:or\b[^\0]*$|(?:{_CHANGES_VALUE})\b)"
)
"""Words that keep a sentence's formulas from being its answer. A NUL stands for each formula."""


def _fraction(value: Fraction) -> str:
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}" if value.denominator > 1 else str(value)


def _both_signs(roots: re.Match[str]) -> str:
    parts = roots[0].removeprefix(r"\{").removesuffix(r"\}").split(",")
    return ", ".join(dict.fromkeys(part.replace(r"\pm", sign) for part in parts for sign in "+-"))


def _repeating(number: re.Match[str]) -> str:
    whole, fixed, cycle = number.groups()
    tail = Fraction(int(cycle), 10 ** len(cycle) - 1) / 10 ** len(fixed)
    return _fraction(Fraction(f"{whole or 0}.{fixed}0") + tail)


def _mixed(number: re.Match[str]) -> str:
    whole, top, bottom = (part for part in number.groups() if part)
    return rf"({whole}+\frac{{{top}}}{{{bottom}}})"


def _exact_decimal(number: re.Match[str]) -> str:
    return number[0] if is_approximation(number[0]) else _fraction(Fraction(number[0]))


_Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]
_NOTATION: _Rules = [
    (r"\\?\$|\\(?:left|right|displaystyle|boxed)(?![a-z])|\*\*(?!\w)|(?<![\w)])\*\*", ""),
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    (r" +", " "),
    (r"^ | ?\.? ?$", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"^\\\(((?:(?!\\\().)*)\\\)$|^\\\[(.*)\\\]$", r"\1\2"),
    (r"_\{ ?\\(max|min) ?\}", r"_{\1}"),
    (r"(?<=\d)\.(?=[/*)])", ""),
    (rf"^{_TEXT}\{{ ?\((\d+)\) ?\}}$", r"\1"),
    (r"^\\approx ?", ""),
    (r"\\varnothing", r"\\emptyset"),
    (r"\*\*(\d+|[a-z])", r"^{\1}"),
    (r"\\frac ?(\\pi)(?![a-z]) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1}{\2\3}"),
    (rf"^{_TEXT}\{{ ?(-?[\d.,/]+)( [A-Za-z ]+)\}}$", r"\1\\text{\2}"),
    (rf"{_TEXT}\{{ ?percent ?\}}| ?percent\b|(?<!\\)%", r"\\%"),
    (rf"{_TEXT}\{{ ?([ei]|-?[\d.,/]+) ?\}}", r" \1"),
    (r"(?<![\\a-z])(pi|sqrt|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt(\d{2,})", r"\\sqrt{\1}"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?(\d+) ?\^(?:\\circ|\{\\circ\}) ?(?(2)\))", r"\1(\\frac{\3\\pi}{180})"),
]
_NUMBERS: _Rules = [
    (r"^((?:[a-z] ?= ?)?-?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?)$", lambda number: re.sub("[, ]", "", number[0])),
    (r"(?<=[}c]\{)\d{1,3}(?:,\d{3})+(?=\})", lambda number: number[0].replace(",", "")),  # in a \frac
    (r",(?=\d)", ", "),
    (r"(?<![A-Za-z\\])E(?=_)", r"\\varepsilon"),  # the parser keeps E for expected values and powers of ten
    (r"^(?!.*\([^()]*,).*\\pm(?![a-z]).*", _both_signs),
    (r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)$", r"\1\\cdot 10^{\2}"),
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    (r"(?<![\w.^])(\d+) ?(?:\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))| (\d+)/(\d+))", _mixed),
    (r"\d*\.\d++(?! ?\\%)", _exact_decimal),
    (r"((?<![\w.^])\d+|\)) ?(?=\([-\d\\({]|\{?\\frac)|(\)) ?(?=\d)", r"\1\2\\cdot "),
]


def is_unsolved(answer: str, gold: str, problem: str) -> bool:
    """Whether it stops at an equation such as `2x = 5`, of which the library would read the right side alone."""
    if "=" in gold:
        return False
    for item in items(answer):
        left, *others = re.split("(?<![!<>])=", item)
        if others and _is_expression_to_solve(left, others[-1]) and not asks_for(problem, left):
            return True
    return False


def _is_expression_to_solve(left: str, right: str) -> bool:
    """`2x` and `x^2` are. `x`, `f(2)` and `a_3` are names, and `m + n` cannot be solved for one letter."""
    bare = re.sub(r"\\(?:frac|sqrt|cdot|times|pi)(?![a-z])", "*", left)
    found = set(re.findall(r"[A-Za-z\\]", bare))
    if len(found) != 1 or not re.fullmatch("[a-df-hj-z]", unknown := found.pop()):  # e and i are constants
        return False
    is_named = re.search(rf"{unknown}(?:[_(']|\^\{{-1\}})", bare) or not re.search(r"[-+*/^|!\d]", bare)
    return not is_named and unknown not in letters(right)


def asks_for(problem: str, expression: str) -> bool:
    """Whether the problem has it on its own, and not only in an equation or a longer formula."""
    written, sign = "[ {}]*".join(map(re.escape, squeezed(expression))), "[-+*/^=<>]"
    alone = rf"(?<!\w)(?<!{sign})(?<!{sign} ){written}(?!\w|[ }}]*{sign} ?[-\w(\\{{])"
    return bool(re.search(alone, plain_notation(problem)))


def letters(formula: str) -> set[str]:
    return set(re.findall("[A-Za-z]", re.sub(rf"{_TEXT}\{{[^{{}}]*\}}|\\[A-Za-z]+", "", formula)))


def squeezed(formula: str) -> str:
    return re.sub("[ {}]", "", formula)


def formulas(text: str) -> list[str]:
    return [next(filter(None, span)) for span in _SPAN.findall(text)]


def without_formulas(text: str) -> str:
    """Return text with a NUL in place of each formula."""
    return _SPAN.sub("\0", text)


def is_name(side: str) -> bool:
    """Whether one side of an equation only names the other, as `x`, `f(2)`, `a_{n+1}` and `\\angle ABC` do."""
    bare = re.sub(r"_\{[^{}]*\}|_\w|(?<=[\w}'])\([^()]*\)|\^\{(?:-1|\\prime)\}|\\frac\{d ?\w\}\{d ?\w\}", "", side)
    return not re.search(r"[-+*/^!\d]|\\(?:frac|sqrt|cdot|times|ln|log|sin|cos|tan)", bare)


def items(answer: str) -> list[str]:
    return [item.strip() for item in _BETWEEN_ITEMS.split(answer)]


def is_approximation(text: str) -> bool:
    """Whether it is a decimal with enough digits to stand for a number that has no exact one."""
    return bool(re.fullmatch(r"-?\d*\.\d{6,}", text)) and len(text.replace(".", "").lstrip("-0")) >= 6


def formula_in(answer: str) -> str:
    """Return the formula that a final answer gives, without the words around it."""
    sentence = re.split(r",? (?:because|since|as required|as desired|which)\b", answer)[0]
    sentence = re.sub(r"^(?!\\text)\D*? is ", "", sentence)  # "the largest $n$ is 34"
    spans = formulas(sentence)
    return ", ".join(spans) if spans and not _DOUBT.search(without_formulas(sentence)) else sentence


def plain_notation(answer: str) -> str:
    """Remove spacing, sizing and money signs, and give each symbol one spelling."""
    return _rewrite(answer.translate(_SYMBOLS), _NOTATION).strip()


def without_option_letter(answer: str) -> str:
    """Make `\\textbf{(C) }12` into `12`."""
    return re.sub(
        rf"^(?:{_TEXT}\{{ ?\([A-E]\) ?\}}|\([A-E]\) )[ :]*(?=[^ ,])(?!{_TEXT}\{{ ?(?:or|and|\()|or|and|\([A-E]\))",
        "",
        answer,
    )


def without_unit(answer: str) -> str:
    unit = _UNIT.search(answer)
    return answer[: unit.start()] if unit and not _NOT_A_UNIT.search(unit[0]) else answer


def without_short_unit(answer: str, problem: str) -> str:
    """Drop a unit such as the `m` of `5 m`, unless the problem has a variable of that name."""
    if not (measurement := _MEASUREMENT.fullmatch(answer)):
        return answer
    prose = re.sub(rf"(?<=[\d\0]){_SHORT_UNIT}\b", "", without_formulas(problem))
    variables = letters(" ".join(formulas(problem) + re.findall(r"(?<![A-Za-z'\u2019])[A-Za-z](?![A-Za-z])", prose)))
    return answer if letters(measurement[2]) <= variables else measurement[1]


def in_axis_order(answer: str) -> str:
    """`y = 2, x = 1` as `x = 1, y = 2`. The library takes a point's coordinates in the order written."""
    parts = items(answer)
    axes = {part[0] for part in parts if re.match("[xyz] ?=", part)}
    return ", ".join(sorted(parts)) if len(axes) == len(parts) else answer


def exact_numbers(answer: str) -> str:
    """Write decimals and mixed numbers as fractions, so that nothing is rounded."""
    return _rewrite(answer, _NUMBERS)


def words(answer: str) -> str | None:
    """The answer if it is text and not a formula, such as `\\text{(C)}`."""
    if re.fullmatch("[A-Za-z]{4,}", answer) and sorted(answer.lower()) != list(answer.lower()):  # `abcd` is a product
        return bare_words(answer)
    text = re.fullmatch(rf"{_TEXT}\{{([^{{}}\\]*)\}}", answer)
    return bare_words(text[1]) if text and not re.match(r" ?-?\d", text[1]) else None


def bare_words(answer: str) -> str:
    return " ".join(re.sub(rf"{_TEXT}|[{{}}().]", " ", answer).casefold().split())


def _rewrite(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
