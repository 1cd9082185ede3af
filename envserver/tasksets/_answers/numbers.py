"""Reads the exact value of a final answer that should be one number."""

import re
from collections.abc import Iterable
from fractions import Fraction

from envserver import ConfigError
from envserver.tasksets._answers.reader import NUMBER_WORDS, Form, boxed, final_answers

_TAIL = 600
_PLAIN = re.compile(r"-?[0-9]{1,30}")
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\u00a0": " ", "\u2009": " ", "\u202f": " "}
    | {"½": " 1/2", "¼": " 1/4", "¾": " 3/4", "\u2153": " 1/3", "\u2154": " 2/3", "\u00d7": "*", "\r": ""}
    | {"²": "^2", "³": "^3"}
)
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>]*>>|\\!|\\?[$€£¥₹]|\b(?:usd|us(?=\$)|rs\.?(?= ?\d))|(?<=\d):00\b", ""),
        (r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))", r" \1\2/\3\4"),
        (r"\\(?:times|cdot)", "*"),
        (r"(?<=\d) ?[*x] *10\^\{?(-?\d\d?)(?!\d)\}?", r"e\1"),
        (r"\^\{?\\circ|(?<=[a-z}])\^\{?[23]\}?", " "),
        (r"\{,\}", ","),
        (r"(?<=\d) and a half\b", " 1/2"),
        (
            r"\\(?:text[a-z]*|math[a-z]+|mbox|boxed|fbox|framebox|left|right|q?quad|large|displaystyle|[,;: %()\[\]])",
            " ",
        ),
        (r"\*\*|__|[`{}\"\t]|</?(?:b|strong)>", " "),
        (r" +", " "),
    )
]
_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])-|^\s?-\s|(?<==\s)-\s|\b(?:negative|^\s?minus)\s)?
    (?: (?:(?P<whole>\d+)\s)? (?P<top>\d+)\s?/\s?(?P<bottom>\d+)(?![.,]?\d)
      | (?P<digits>(?:(?!0)\d{1,3}(?:(?:,\d{3})+|(?:\s\d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
        (?:e(?P<power>[-+]?\d{1,2})(?!\d))? )
    (?:\s?(?P<scale>hundred|thousand|million|billion|trillion|(?<=\d)k)(?:(?<!k)s)?\b)?""",
    re.VERBOSE,
)
_SCALES = {
    None: 1,
    "hundred": 100,
    "k": 10**3,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_IN_WORDS = dict(zip(NUMBER_WORDS.split(), [*range(20), *range(20, 100, 10)], strict=True))
_NUMBER_WORD = "|".join(_IN_WORDS)
_NOT_A_UNIT = (
    rf"{_NUMBER_WORD}|hundred|thousand|\w+illion|dozen|hal[fv]|third|quarter|\w+ths?\b(?<!months)|squared|cubed"
)
_EXPLANATION = re.compile(
    r"\b(?:because|since|which|for|per|in|after|from|with|on|at|over|every|each|out of|when|given)\b"
    r"|(?<!well )\bas\b(?! well)|, (?:not|so)\b|(?:;| -) [a-z]{2}(?<!or)"
    r"|\([^()]*(?:[*+=/]|\b(?:at|each|times|plus|minus)\b)"
)
_OPENING_CLAUSE = re.compile(
    r"^\W*(?:so,? |therefore,? )?(?:after|with|if|since|in|for|at|over|on|when|by|from)\b.*?, "
)
_DOUBT = re.compile(
    r"\b(?:or|not|either|maybe|perhaps|possibly|between|alternatively)\b|n't\b|\d is (?:wrong|incorrect)\b"
    r"|\b(?:than|at least|at most|up to|twice|thrice|double|triple|(?:half|root|square|cube|third|quarter) of) ?-?\d"
    r"|(?:^|\bis) ?(?:over|under|above|below) ?-?\d|\d (?:ten|hundred|thousand)ths|\d dozen"
    rf"|\d (?:plus|minus|times|divided by) (?:{_NUMBER_WORD})\b|\b(?:{_NUMBER_WORD}) (?:plus|minus|times) -?\d"
    r"|[?<>≠≤≥±√π^]|\\(?!approx)[a-z]|\d ?(?:x\b|\+ ?(?:[a-z]\b|$)|squared|cubed)"
)
"""What makes a number a bound, a guess or part of an expression."""
_ANOTHER = re.compile(r"\b(?:or|maybe|perhaps|(?:could|might|may)(?: also)? be) (?=-?\d)")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
_CLOSING_CHECK = re.compile(
    r"(?i)(?:^|\n|(?<=\. ))[^\w\n]*(?:let\S* (?:\w+ )?|to )?(?:double.)?(?:check|verif)\D*[^\n=]*=.*\D*$"
)
_EITHER_WAY = re.compile(r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}\D*")
"""A number whose mark may be a decimal one, or may group its thousands."""
_DECIMAL = re.compile(r"[^\d.,]*(?:\d+|\d{1,3}(?:[., ]\d{3})+)(?P<mark>[.,])(?:\d\d?|\d{4,}|(?<=\b0.)\d{3})\D*")
_ACCOUNTING = re.compile(r"[$€£]?(?:\([$€£]?\d[\d., ]*%?\)|\d[\d., ]*-)")
"""(3) or 3-, which is how a spreadsheet may write -3."""
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")


def final_number(reply: str, form: Form | None = None, question: str = "") -> Fraction | None:
    """Return None if the reply gives no number, or more than one. With a `form`, it must hold the number alone."""
    if answers := final_answers(reply, form):
        if any(re.search(r"\d!", answer) and answer in boxed(reply) for answer in answers):  # a factorial
            return None
        values = {_alone(answer) if form else _marked(answer) for answer in answers}
        return values.pop() if len(values) == 1 else None
    return _closing_number(reply, question)


def gold_number(answer: str) -> Fraction:
    """Return a gold answer's value. One that cannot be read is an error, because every reply would score 0."""
    written = (boxed(answer) or [answer])[-1] if "\\boxed" in answer else answer
    is_a_code = re.match(r"#|[A-Za-z]+[:_-]?\d", written) and not re.match(r"(?i)rs|usd", written)  # #DIV/0!, B12
    if is_a_code or _ACCOUNTING.fullmatch(written) or (value := _marked(written)) is None:
        raise ValueError(f"the answer {answer[:60]!r} is not one number, written as in 1,234.5 or -3")
    return value


def check_decimal_marks(answers: Iterable[str], data: str) -> None:
    """Refuse a file whose decimals are mostly commas, if it has an answer such as 1.250 that would be misread."""
    written = [answer for answer in answers if len(answer) < 100 and ("," in answer or "." in answer)]
    decimals = [decimal for answer in written if (decimal := _DECIMAL.fullmatch(answer))]
    commas = [decimal[0] for decimal in decimals if decimal["mark"] == ","]
    if 2 * len(commas) > len(decimals) and (doubtful := next(filter(_EITHER_WAY.fullmatch, written), None)):
        raise ConfigError(
            f"{data}: the answer {commas[0]!r} has a decimal comma, so {doubtful!r} can be read in two ways; "
            "write every number as in 1234.5"
        )


def numeral(gold: str) -> str:
    """Return a gold answer as it is if it is a number alone, and otherwise its value."""
    return gold if _alone(gold) is not None else str(gold_number(gold))


def _alone(answer: str) -> Fraction | None:
    number = _NUMBER.fullmatch(_without_markup(answer).strip(" %"))
    return _value(number) if number else None


def _marked(answer: str) -> Fraction | None:
    if _PLAIN.fullmatch(answer):
        return Fraction(int(answer))
    plain = _without_markup(answer).strip()
    if not re.search(r"\d", plain):
        return _spelt_out(plain)
    if not (first := _NUMBER.match(plain)) or not (reason := _EXPLANATION.search(plain, first.end())):
        return _in_sentence(answer)
    value = _only_number(plain[: reason.start()])
    others = [_NUMBER.match(plain, offer.end()) for offer in _ANOTHER.finditer(plain, reason.start())]
    is_a_list = re.match(r"[\d.,]+( [a-z]+)\b.*[,;] [\d.,]+\1\b", plain)  # "17 eggs per day, 18 eggs per day"
    return None if is_a_list or any(other and _value(other) != value for other in others) else value


def _closing_number(reply: str, question: str) -> Fraction | None:
    """With no marker, read the last sentence that holds a number, unless it is the question's or ends a list."""
    whole = reply.rstrip()
    tail = _CLOSING_CHECK.sub("", whole[-_TAIL:])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(tail) if re.search(r"\d", sentence)]
    if not sentences:
        return _spelt_out(tail.lower().strip(" .*"))
    last = sentences[-1]
    if (len(whole) > _TAIL and tail.lstrip().startswith(last)) or (" " in last and last in question):
        return None
    value = _in_sentence(last)
    for previous in map(_without_markup, sentences[-2:-1]):
        is_bare = not re.search(r"[a-z=+/]|\d ?[*-]", previous)
        if (is_bare or _NUMBER.sub("", previous) == _NUMBER.sub("", _without_markup(last))) and _only_number(
            previous
        ) != value:
            return None
    return value


def _in_sentence(sentence: str) -> Fraction | None:
    plain = _without_markup(sentence)
    if (bold := _BOLD.findall(sentence)) and re.search("[a-z]", plain) and not _DOUBT.search(plain):
        return _only_number(_without_markup(", ".join(bold)))
    main_clause = _OPENING_CLAUSE.sub("", plain)
    return _only_number(main_clause if re.match(r"\W*[a-z]{2}.*\d", main_clause) else plain)


def _only_number(plain: str) -> Fraction | None:
    """Return the number after the last `=`, if nothing beside it says otherwise."""
    *working, result = plain.split("=")
    values = [_value(number) for number in _NUMBER.finditer(result)]
    if _DOUBT.search(result.replace(" or ", " ") if len(values) > 1 else result):  # "0.5 or 1/2" is one answer
        return None
    if re.search(r"\bor\b|[<>!]$|= ?-?[\d.]+ ?(?:,|;|and) ?[a-z] ?$", "=".join(working)):  # "x >= 18", "x = 17, x = 18"
        return None
    values += [_value(bare) for side in working if (bare := _NUMBER.fullmatch(side.strip()))]  # "17 = 18"
    return values[0] if len(set(values)) == 1 else None


def _spelt_out(plain: str) -> Fraction | None:
    """Read a number below 100 that is written in words, with at most a unit after it."""
    words = re.fullmatch(rf"(?:(\w+ty)[- ])?({_NUMBER_WORD})(?: (?!{_NOT_A_UNIT})[a-z]+)?", plain)
    if not words or (words[1] and not (words[1] in _IN_WORDS and 0 < _IN_WORDS[words[2]] < 10)):
        return None
    return Fraction(_IN_WORDS.get(words[1], 0) + _IN_WORDS[words[2]])


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > 100:  # it may go on past the stretch that was read
        return None
    if number["digits"]:
        value = Fraction(re.sub(r"[,\s]", "", number["digits"])) * Fraction(10) ** int(number["power"] or 0)
    elif int(number["bottom"]):
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    else:
        return None
    return value * _SCALES[number["scale"]] * (-1 if number["minus"] else 1)


def _without_markup(text: str) -> str:
    text = text.lower().translate(_SYMBOLS)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text
