"""Reads the one number that a reply gives as its answer.

The reply is scanned once for markers. Everything else looks at a short stretch after a marker, so no reply is slow.
"""

import re
from fractions import Fraction
from itertools import islice, takewhile

from envserver.tasksets._shared.replies import MOST_MARKERS, braced, with_box_braces

_STRETCH = 300
_MARKER = re.compile(
    r"####(?!#)|\\boxed\s?\{|\\fbox\{|<answer>|\n[*_]{0,2}a[*_]{0,2}:"
    r"|answer[*_}\"]{0,2}(?: ?[:=]| (?:is|would be|will be|should be|must be)\b[*_}]{0,2}:?| ?(?=\r?\n))"
)
_CLOSER = re.compile(r'</answer>|,\s*"\w+":')
_PLAIN = re.compile(r"[ $]{0,3}(-?\d{1,30})\.?\s*")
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
        (r"\bas well as\b", "and"),
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"\\(?:text[a-z]*|math[a-z]+|mbox|boxed|fbox|left|right|q?quad|large|displaystyle|[,;: %()\[\]])", " "),
        (r"\*\*|__|[`{}\"\t]|</?(?:answer|b|strong)>", " "),
        (r" +", " "),
    )
]
_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])-|^\s?-\s|(?<==\s)-\s|\b(?:negative|^\s?minus)\s)?
    (?: (?:(?P<whole>\d+)\s)? (?P<top>\d+)\s?/\s?(?P<bottom>\d+)(?![.,]?\d)
      | (?P<digits>(?:\d{1,3}(?:(?:,\d{3})+|(?:\s\d{3})+)(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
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
_LEAD = re.compile(
    r"(?:[\s:*_(\[≈~=+]|\\approx|(?:about|approximately|exactly|equal to|therefore|clearly|really|[a-z] ?=))*"
)
_ENUMERATOR = re.compile(r" ?(\d{1,2})(?:[.):] [a-z]|\.\d [a-z]+ [a-z]+ [a-z])")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
_EXPLANATION = re.compile(
    r"\b(?:because|since|as|which|for|per|in|after|from|with|on|at|over|every|each|out of|when|given)\b"
    r"|\([^()]*(?:[*+=/]|\b(?:at|each|times|plus|minus)\b)"
)
_NUMBER_WORD = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|for|fif|six|seven|eigh|nine)"
    r"(?:teen|ty)|twenty|(?:a )?(?:hundred|thousand|million|dozen)"
)
_ANSWER_IN_WORDS = re.compile(rf"(?:{_NUMBER_WORD}|none|unknown|undefined|impossible)\b")
_DOUBT = re.compile(
    r"\b(?:or|not|either|maybe|perhaps|possibly|between|alternatively)\b"
    r"|\b(?:(?:more|less|fewer|greater) than|at least|at most|half of) ?-?\d"
    r"|\b(?:twice|thrice|double|triple|half|(?:root|square|cube|third|quarter) of) ?-?\d|\d (?:ten|hundred|thousand)ths"
    rf"|\d (?:plus|minus|times|divided by) (?:{_NUMBER_WORD})\b|\b(?:{_NUMBER_WORD}) (?:plus|minus|times) -?\d"
    r"|(?:^|:|####|\bis) ?(?:over|under|above|below) ?-?\d|\d is (?:wrong|incorrect)\b"
    r"|n't\b|[?<>≠≤≥±√π^]|\\(?!approx)[a-z]|\d ?(?:x\b|\+ ?[a-z]\b|squared|cubed)"
)
_ALTERNATIVE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|actually|wait|(?:could|might|may)(?: also| well)? be)\b"
    r"(?:[ ,:]|it(?:'s| is)|no|even|just)*(?=-?\.?\d)|\n[ *,-]*(?=[\d.,]*\d[ .,]*(?:\n|$))"
    r"|(?<=\d\.) (?=\d+(?:\. \d|\.?\s*$))"
)
_UP_TO_NEXT_NUMBER = re.compile(rf".*?(?:{_SENTENCE_END.pattern})\D*")
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")


def final_number(reply: str) -> Fraction | None:
    """None when the reply gives no answer, or more than one."""
    text = "\n" + with_box_braces(reply).lower()
    if " " * 8 in text:
        text = re.sub(" {2,}", " ", text)
    markers = list(islice(_MARKER.finditer(text), MOST_MARKERS + 1))
    if len(markers) > MOST_MARKERS:
        return None
    answers: set[Fraction | None] = set()
    for ordinal, marker in enumerate(markers, 1):
        answers |= _marked(text, marker, ordinal, is_last=ordinal == len(markers))
        if len(answers) > 1 or None in answers:
            return None
    if not answers and not (markers and _gives_only_words(text, markers[-1])):
        answers = _closing_sentence(text)
    return answers.pop() if len(answers) == 1 else None


def gold_number(answer: str) -> Fraction:
    """The value of a reference answer. One that cannot be read is an error, because every reply would score 0."""
    if (value := final_number(f"#### {answer}")) is None:
        raise ValueError(f"the answer {answer[:60]!r} is not one number, written as in 1,234.5")
    return value


def _gives_only_words(text: str, marker: re.Match[str]) -> bool:
    """Whether the last marker gives an answer that is no numeral. No unmarked number may then stand in for it."""
    if _PLAIN.fullmatch(written := text[marker.end() : marker.end() + _STRETCH]):
        return False
    if marker[0].endswith("{"):
        written = braced(text, marker.end(), _STRETCH) or ""
    after = _LEAD.sub("", _without_markup(_CLOSER.split(written, maxsplit=1)[0]), count=1).strip()
    if _ANSWER_IN_WORDS.match(after):
        return not re.search(r"\d", after)
    is_prose = re.search(r" (?:is|be)\b|^\n", marker[0]) and not text.endswith("final ", 0, marker.start())
    is_heading = marker[0] == "####" and "\n" in after
    return after[:1].isalpha() and not (is_prose or is_heading or re.search(r"\d", after))


def _marked(text: str, marker: re.Match[str], ordinal: int, is_last: bool) -> set[Fraction | None]:
    """The answers that a marker gives, with None for one that is no plain number. Empty if it marks no answer."""
    if marker[0].endswith("{"):
        return _in_box(text, marker)
    written = _CLOSER.split(text[marker.end() : marker.end() + _STRETCH], maxsplit=1)[0]
    if plain := _PLAIN.fullmatch(written):
        return {Fraction(int(plain[1]))}
    after = _without_markup(written)
    if marker[0] == "<answer>":
        return _sentence(after.strip(), written)
    if marker[0].startswith("\n"):  # "A:"
        is_a_thing_beside_b = re.search(r"\n ?b ?:", after)
        opens_the_working = not is_last and re.match(r" ?[\d.,]+(?: [a-z]+){3}", after)
        if is_a_thing_beside_b or opens_the_working:
            return set()
    below = re.sub(r"^[ :]*\n\s*(?:- )?", "", after)
    step = _ENUMERATOR.match(below)
    if step and int(step[1]) <= ordinal and (marker[0] == "####" or below != after):  # a numbered heading or list
        return set()
    after = _LEAD.sub("", below, count=1)
    statement = _SENTENCE_END.split(after, maxsplit=1)[0]
    if not _NUMBER.match(statement):
        # "Final answer: she makes $20" must not be passed over for an earlier marker.
        is_final = text.endswith("final ", 0, marker.start()) and len(_NUMBER.findall(statement)) == 1
        return _stated(statement) if is_final and ordinal > 1 and is_last else set()
    claim = _EXPLANATION.split(statement, maxsplit=1)[0]
    if "=" in claim and marker[0] != "####" and not _DOUBT.search(claim):  # working that follows "Answer:"
        return set()
    if re.match(r"[\d.,]+( [a-z]+)\b.*[,;] [\d.,]+\1\b", statement):  # "17 eggs a day, 18 eggs a day"
        return {None}
    return _stated(claim) | _alternatives(after)


def _in_box(text: str, marker: re.Match[str]) -> set[Fraction | None]:
    if (content := braced(text, marker.end(), _STRETCH)) is None or re.search(r"\d!", content):
        return {None}
    plain = _PLAIN.fullmatch(content)
    answers: set[Fraction | None] = {Fraction(int(plain[1]))} if plain else _stated(_without_markup(content))
    if not answers:
        return set()
    if before := re.search(
        r"(?<![\d/.])(-?[\d.,/]*\d)[$ ]+or[$ ]+$", text[max(0, marker.start() - 30) : marker.start()]
    ):
        answers |= _stated(before[1])
    end = marker.end() + len(content)
    if re.search(r"\d", after := text[end : end + _STRETCH]):
        answers |= _alternatives(after := _without_markup(after))
        if listed := re.match(r" ?(?:[,;/]|and) ?(?=-?\d)", after):
            answers.add(_number_at(after, listed.end()))
    return answers


def _closing_sentence(text: str) -> set[Fraction | None]:
    """With no marker, the answer is in the last sentence that holds a number."""
    tail = text.rstrip()[-2 * _STRETCH :]
    sentences = [sentence for sentence in _SENTENCE_END.split(tail) if any(map(str.isdecimal, sentence))]
    if not sentences or (len(text) > 2 * _STRETCH + 1 and tail.startswith(sentences[-1])):
        return set()
    answers = _sentence(_without_markup(sentences[-1]), sentences[-1])
    for previous in map(_without_markup, sentences[-2:-1]):
        is_bare = not re.search(r"[a-z=+/]|\d ?[*-]", previous)
        if is_bare or _NUMBER.sub("", previous) == _NUMBER.sub("", _without_markup(sentences[-1])):  # a list
            answers |= _stated(previous)
        answers |= _alternatives(previous)
    return answers


def _sentence(plain: str, written: str) -> set[Fraction | None]:
    if (bold := _BOLD.findall(written)) and not _DOUBT.search(plain):
        return {answer for part in bold for answer in _stated(_without_markup(part))}
    return _stated(plain)


def _stated(claim: str) -> set[Fraction | None]:
    working, _, result = claim.rpartition("=")
    values = [_value(number) for number in islice(_NUMBER.finditer(result), 4)]
    if len(values) == 4:
        return {None}
    if _DOUBT.search(result):
        restated = len(values) > 1 and not _DOUBT.search(result.replace(" or ", " "))  # "0.5 or 1/2"
        return set(values) if restated or not values else {None}
    if re.search(r"\bor\b|[<>!]$|= ?-?[\d.]+ ?(?:,|;|and) ?[a-z] ?$", working):  # "x >= 18", "x = 17, x = 18"
        return {None}
    if bare := _NUMBER.fullmatch(working.strip()):
        return {*values, _value(bare)}
    return set(values)


def _alternatives(text: str) -> set[Fraction | None]:
    """Other answers that this sentence offers, or the next number after it."""
    reach = _UP_TO_NEXT_NUMBER.match(text)
    end = reach.end() if reach else len(text)
    offers = takewhile(lambda offer: offer.end() <= end, _ALTERNATIVE.finditer(text))
    return {_number_at(text, offer.end()) for offer in islice(offers, 3)}


def _number_at(text: str, start: int) -> Fraction | None:
    number = _NUMBER.match(text, start)
    return _value(number) if number else None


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
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text
