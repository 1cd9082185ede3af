"""Finds a reply's final answer, for every grader. It never sees the gold answer, so a reply gets one guess.

1. List the places where the reply marks an answer.
2. Take the last. An earlier one was a step, or has been corrected.
3. Add whatever is offered beside it, as in `\\boxed{5} or 6`. A grader pays only if all of these agree.

The reply is scanned once for markers. Everything else looks at a short stretch near one, so no reply is slow.
"""

import re
from itertools import islice
from typing import Literal, NamedTuple

LONGEST_ANSWER = 1000
NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
)
Form = Literal["box", "tag", "hashes", "label", "prose"]

_MOST_MARKERS = 100
_NEARBY = 300
_MARKER = re.compile(
    r"""(?=[\\<\#aoc])(?:
      (?P<box>    \\(?:boxed|fbox|framebox)\s?\{ | \\boxed\ (?=-?(?:\d|\\[dt]?frac|\\sqrt|\\pi)) )
    | (?P<tag>    <answer> )
    | (?P<hashes> (?<!\#)\#{4}(?!\#) )
    | (?P<label>  answer[*_}"]{0,2}\ ?[:\uff1a] | ^(?-i:A):
                | (?:(?<=final\ )|(?<=[*\#]\ )|(?<=\*)|^)answer[*_}]{0,2}\ ?\r?$ )
    | (?P<prose>  (?<!this\ )(?<!that\ )answer[*_]{0,2}\ (?:is|(?:would|will|should|must)\ be)\b
                | (?<=correct\ )(?:option|choice)\ is\b ))""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"(?:(?![.,]? [A-Za-z]{2}|\.\s)[^\n$\\]|\\[^)\]])*+")
_BEFORE_ANSWER = re.compile(
    r"(?:[\s:}✅]|[*_]{1,2}(?=[\s:])|(?<=\n)[-*•>] |(?:clearly|therefore|indeed|actually|simply|thus),? )*+"
)
_DISPLAY = re.compile(r"\$\$[^$]++\$\$|\\\[(?:[^\\]|\\[^][])++\\\]|```\w*\n(?P<code>[^`]++)```")
_SENTENCE = re.compile(r'(?:\{[^{}\n]*+\}|(?!,\s*"\w+":|(?<=[!?]) [A-Z]|\.[*_]*(?:\s|$))[^\n])*+')
_OPENING_MARKUP = re.compile(r"(?:[\s*_$]|\\[\[(]|\\begin\{[a-z*]+\})*")
_LINE = re.compile(r"[^\n]*+")
_VALUE = r"[-\u2212+*_`\"(\[ ]*+(?:\.?\d|[$\\€£]|[A-Za-z] ?=|[A-J]\b(?! (?!or\b|and\b)[a-z]))"
_STARTS_AS_VALUE = re.compile(
    rf"{_VALUE}|(?:not|either|negative|about|approximately|{NUMBER_WORDS.replace(' ', '|')})\b"
)
_NUMBERED_STEP = re.compile(r"[*_]*\d{1,2}(?:[.)]|\.\d) +[*_]*[A-Z][a-z].*\n\s*\S")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_JOINING_WORDS = frozenset({"and", "or", "the", "final", "that", "is", "also"})

_MARKUP = r"(?:[\s$*_,;:.(){}-]|\\[][(),; ]|\\(?:text|q?quad))"
_HEDGE = (
    r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|actually|wait"
    r"|(?:could|might|may)(?: also| well)? be)\b)"
)
_FILLER = r"(?i:\b(?:it's|it|is|no|but|even|just|else|option|the|answer)\b)"
_OFFER_AFTER = re.compile(
    rf"(?:{_MARKUP}*?[a-z]+\b){{0,3}}?(?:{_MARKUP}|{_FILLER})*+{_HEDGE}(?:[\s,:}}]|{_FILLER}|{_HEDGE})*+"
    rf"(?={_VALUE}|(?-i:[A-Z][a-z]+|more|less)\W*(?:\n|$))"
    r"|[$*]*+ ?(?:[,;/]|and) ?(?=\$?-?[\d.]+\$?\W*(?:\n|$))"
    r"|[.*]*+\s++(?:[-*] )?(?=(?:-?\d[\d.,/]*+|\(?[A-J]\b\)?)[ .,*]*(?:\n|$))"
)
"""What leads from an answer to another: a word such as `or`, a comma, or nothing at all before a bare value."""
_OFFER_BEFORE = re.compile(r"(?:(?<![\w.])(-?[\d.,/]*\d|[A-J])(?:[$ )]|\\\))+or|\b(not))(?:[$ *]|\\\()+$")
_DISOWNED = re.compile(r"\d|(?:[$*]|\\\))*(?:\?| (?:is|was) (?:wrong|incorrect)\b)")
_CALCULATION_AFTER = re.compile(
    r"(?: ?(?:[-+^]|\\times|\\cdot|\\div) ?\{?\d[\d.]*+\}?)++ ?(?:\$|\\[)\]]|\.?(?:\n|$))|\.\d"
)
_CALCULATION_BEFORE = re.compile(r"(?:\d ?(?:\+|\\times|\\cdot) ?|[$=(] ?-|\w -)\Z")
_DENIAL = re.compile(r"(?i)\b(?:no|not|or|cannot|none|unknown|impossible|undefined)\b|n't\b")
_ENDS_IN_HEDGE = re.compile(rf"{_HEDGE}(?:{_MARKUP}|{_FILLER})*+$")


class _Mark(NamedTuple):
    form: Form
    start: int
    end: int
    answer: str
    is_firm: bool = True
    """False for what may be a remark or a heading, such as `the answer is correct`. Any firm mark outranks it."""


def final_answers(text: str, form: Form | None = None, whole_lines: bool = False) -> list[str]:
    """Return the last answer that `text` marks, and those offered beside it. With no mark at all, return nothing.

    An answer is empty if it cannot be read, or is not in `form`. One that follows a word such as `Answer:` ends with
    its sentence, unless `whole_lines` is set.
    """
    marks = _marks(text, _LINE if whole_lines else _SENTENCE)
    marks = [mark for mark in marks if mark.is_firm] or marks[-1:]
    if not marks:
        return [""] if form else []
    final = [marks.pop()]
    if marks and _restates(final[0], marks[-1]):
        final = [marks.pop()]
    while marks and _is_beside(text, marks[-1], final[0]):
        final.insert(0, marks.pop())
    if form and all(mark.form != form for mark in final):
        return [""]
    if _is_an_operand(text, final[-1]):
        return [""]
    answers = [*_offered_before(text, final[0]), *(mark.answer for mark in final), *_offered_after(text, final[-1])]
    return list(dict.fromkeys(answers))


def only_answer(text: str) -> str:
    """Return the final answer, or all of `text` if it marks none. It is empty if several are offered."""
    answers = final_answers(text, whole_lines=True) or [text.strip()]
    return answers[0] if len({answer.strip("*. ").casefold() for answer in answers}) == 1 else ""


def boxed(text: str) -> list[str]:
    """Return the content of each outermost box, or nothing if one is never closed."""
    contents = [mark.answer for mark in _marks(text, _SENTENCE) if mark.form == "box"]
    return contents if all(contents) else []


def asked_form(prompt: str, default: Form) -> Form:
    """Return the last form of answer that a prompt mentions."""
    forms: dict[str, Form] = {"boxed{": "box", "<answer>": "tag", "####": "hashes", "Answer:": "label"}
    last = max(forms, key=prompt.rfind)
    return forms[last] if last in prompt else default


def in_form(answer: str, form: Form) -> str:
    return {"box": "\\boxed{{{}}}", "tag": "<answer>{}</answer>", "hashes": "#### {}"}.get(form, "Answer: {}").format(
        answer
    )


def _marks(text: str, extent: re.Pattern[str]) -> list[_Mark]:
    markers = list(islice(_MARKER.finditer(text), _MOST_MARKERS + 1))
    if len(markers) > _MOST_MARKERS:
        return [_Mark("box", 0, len(text), "")]
    marks: list[_Mark] = []
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        if marks and marker.start() < marks[-1].end:  # inside a box or a tag
            continue
        is_enclosed = marker["box"] or marker["tag"]
        if mark := _enclosed(text, marker) if is_enclosed else _introduced(text, marker, following, extent):
            marks.append(mark)
    return marks


def _enclosed(text: str, marker: re.Match[str]) -> _Mark | None:
    """Read a box or a tag. An empty one only quotes the instruction."""
    form: Form = "box" if marker["box"] else "tag"
    after = text[marker.end() : marker.end() + LONGEST_ANSWER]
    if form == "tag":
        content, closer, _ = after.partition("</answer>")
        if not closer or _MARKER.search(content):  # a mention of the tag, or a wrapper around another marker
            return None
    elif marker[0].endswith(" "):
        content, closer = _matched(_UNBRACED, after), ""
    elif (length := _length_to_closing_brace(after)) is not None:
        content, closer = after[:length], "}"
    else:
        return _Mark(form, marker.start(), marker.end(), "")
    if not content.strip(" .\n") or content.startswith("\\phantom"):
        return None
    return _Mark(form, marker.start(), marker.end() + len(content + closer), content.strip())


def _introduced(
    text: str, marker: re.Match[str], following: re.Match[str] | None, extent: re.Pattern[str]
) -> _Mark | None:
    """Read what follows `####`, `Answer:` or `the answer is`, up to the next marker."""
    form: Form = "hashes" if marker["hashes"] else "label" if marker["label"] else "prose"
    start = marker.end() + len(_matched(_BEFORE_ANSWER, text[marker.end() : marker.end() + _NEARBY]))
    stop = min(following.start() if following else len(text), start + LONGEST_ANSWER + 1)
    after = text[start:stop].partition("</answer>")[0]
    display = _DISPLAY.match(after)
    written = display[0] if display else _matched(extent, after)
    answer, rest = (display and display["code"]) or written, after[len(written) :]
    if len(written) > LONGEST_ANSWER:
        return _Mark(form, marker.start(), start, "")
    is_value = bool(_STARTS_AS_VALUE.match(answer)) and (
        form != "hashes" or not answer[:2].isalpha() or not rest.strip()
    )
    leads_to_next = following and start + len(written) == stop and (following["box"] or not is_value)
    if leads_to_next or _OPENING_MARKUP.fullmatch(answer):
        return None
    is_heading = form == "hashes" or "\n" in text[marker.end() : start]
    is_final = text[max(0, marker.start() - 6) : marker.start()].lower() == "final "
    is_wordy = len(_WORD.findall(answer)) >= {"hashes": 1, "prose": 2}.get(form, 4)
    opens_the_working = is_wordy and not is_value and not is_final and re.search(r"\d", rest)
    if opens_the_working or (is_heading and _NUMBERED_STEP.match(text, start, start + _NEARBY)):
        return None
    if marker[0] == "A:" and (not is_value or re.search(r"\n ?[B-E]:", rest)):  # an item of a list
        return None
    is_firm = is_value or form == "label" or (form == "prose" and not answer[0].islower())
    return _Mark(form, marker.start(), start + len(written), answer.strip(), is_firm)


def _restates(last: _Mark, earlier: _Mark) -> bool:
    """Whether closing words only repeat a box or a `####`, as `Answer: it takes 5 hours to go 20 km` does."""
    is_sentence = last.form in ("label", "prose") and len(_WORD.findall(last.answer)) >= 2
    if not is_sentence or earlier.form not in ("box", "hashes") or _DENIAL.search(last.answer):
        return False
    if re.search(r"\d", earlier.answer) and not re.search(r"[\d$\\]", last.answer):  # it says so in words
        return True
    return earlier.form == "box" and bool(re.search(rf"(?<![\w.-]){re.escape(earlier.answer)}(?!\.?\w)", last.answer))


def _is_beside(text: str, earlier: _Mark, later: _Mark) -> bool:
    """Whether an earlier answer is listed with the next, rather than replaced by it."""
    if len(gap := text[earlier.end : later.start]) > _NEARBY:
        gap = " ".join(gap.split())  # padding does not part two answers
    if _ENDS_IN_HEDGE.search(gap[-60:]) and not re.search(r"(?i)\b(?:actually|wait)\b", gap[-60:]):
        return True
    is_working = earlier.form not in ("box", "tag", later.form) and len(_WORD.findall(earlier.answer)) > 2
    if len(gap) > _NEARBY or is_working:
        return False
    words = set(_WORD.findall(gap.lower()))
    is_one_sentence = not re.search(r"[.\n]\s|\b(?:so|thus|hence|then|therefore)\b", gap)
    return (words <= _JOINING_WORDS and not re.search(r"\d.*=", gap)) or (is_one_sentence and "and" in words)


def _is_an_operand(text: str, mark: _Mark) -> bool:
    """Whether a box is part of a formula, as in `\\boxed{18} + 1`. One in `17 + \\boxed{1} = 18` fills a blank."""
    before, after = text[max(0, mark.start - 10) : mark.start], text[mark.end : mark.end + _NEARBY]
    if mark.form != "box" or "=" in _matched(_LINE, after):
        return False
    return bool(_CALCULATION_AFTER.match(after) or _CALCULATION_BEFORE.search(before))


def _offered_before(text: str, mark: _Mark) -> list[str]:
    offer = mark.form == "box" and _OFFER_BEFORE.search(text[max(0, mark.start - 40) : mark.start])
    return [offer[1] or ""] if offer else []


def _offered_after(text: str, mark: _Mark) -> list[str]:
    after = text[mark.end : mark.end + _NEARBY]
    if _DISOWNED.match(after):
        return [""]
    if not (offer := _OFFER_AFTER.match(after)):
        return []
    offered = _matched(_SENTENCE, after[offer.end() :])
    if re.search(r"[\w)] ?[-+*/(].*=", offered):  # another way to work it out
        return []
    return [offered.removesuffix(")") if offered.count(")") > offered.count("(") else offered]


def _length_to_closing_brace(text: str) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _matched(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.match(text)
    return match[0] if match else ""
