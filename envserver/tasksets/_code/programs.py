"""Picks a reply's program from among its code blocks. A block's text is never changed, apart from its indentation."""

import re
import textwrap

_FENCE = re.compile(r"""( *+)(`{3,}+|~{3,}+)\s*+([\w+#-]*+)(?: \w++="[^"]*+")*+\s*+""")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0\b|\bfileinput\b")
_COMMENT = re.compile(r"^[ \t]*+#.*+|(?<= )# [^'\"\n]{0,200}+$", re.MULTILINE)
_FAKES_INPUT = re.compile(r"\bstdin ?= ?(?:io\.)?StringIO\(['\"]")
_DEFINITION = re.compile(r"^(?:(?:def|class|import) (\w+)|([A-Z][A-Z_\d]+) ?=|from \S+ import ([\w, ]+))", re.MULTILINE)
_OTHER_STATEMENT = re.compile(r"^(?!(?:def|class|import|from) |[A-Z][A-Z_\d]+ ?=)[A-Za-z_]", re.MULTILINE)
_MOST_BLOCKS = 20


def find_program(text: str, function: str | None, preamble: str = "") -> str:
    """Return the last block that defines `function`, or that reads input, with the blocks that define its helpers.

    A block that does neither shows how to use the program, or its output. With no block, the program is the whole text.
    """
    bare = text.strip("\r\n").removeprefix("<answer>").removesuffix("</answer>")
    found = _python_blocks(text) if "```" in text or "~~~python" in text else [bare]
    if not (blocks := [block for block in found[-_MOST_BLOCKS:] if block.strip()]):
        return ""
    defines = re.compile(
        rf"\bdef {re.escape(function or '')}\b|^{re.escape(function or '')} ?= ?lambda\b", re.MULTILINE
    )
    if function and not any(map(defines.search, blocks)) and blocks[-1].lstrip("\r\n")[0] in " \t":
        return f"{preamble}\n{blocks[-1]}"  # the function's body alone
    blocks = [_unindented(block) for block in blocks]
    for block in reversed(blocks):
        program = _with_helpers(block, blocks)
        if defines.search(block) if function else _reads_input(program) and not _FAKES_INPUT.search(block):
            return program
    return _with_helpers(blocks[-1], blocks)


def _reads_input(program: str) -> bool:
    return bool(_READS_INPUT.search(_COMMENT.sub("", program)))


def _with_helpers(program: str, blocks: list[str]) -> str:
    """Put before a program the blocks that define a name that it lacks, if they hold nothing but definitions."""
    helpers = [block for block in blocks if block is not program and not _OTHER_STATEMENT.search(block)]
    while helpers:
        lacking = set(re.findall(r"(?<![\w.])\w+", program)) - _defined(re.sub(r"(?m)^[ \t]+", "", program))
        if not (needed := [block for block in helpers if _defined(block) & lacking]):
            break
        helpers.remove(needed[-1])
        program = f"{needed[-1]}\n{program}"
    return program


def _defined(block: str) -> set[str]:
    return {name for names in _DEFINITION.findall(block) for name in re.findall(r"\w+", " ".join(names))} - {"as"}


def _unindented(program: str) -> str:
    """Only if it begins indented, since `dedent` also empties a string's lines of spaces."""
    return textwrap.dedent(program) if program[0] in " \t" else program


def _python_blocks(text: str) -> list[str]:
    """Those marked as Python, or else the unmarked ones. A `>>>` session, or one never closed, is left out."""
    blocks: list[tuple[str, str]] = []
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in text.split("\n"):
        if opening is None:
            start = max(0, line.find("```")) if line.lstrip()[:1] != "`" else 0  # it may follow a sentence
            opening, lines = _FENCE.fullmatch(line, start), []
        elif (last := _before_closing(line.removeprefix(opening[1]), opening[2])) is not None:
            if not (code := "\n".join([*lines, last])).lstrip().startswith(">>>"):
                blocks.append((opening[3].lower(), code))
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]))
    marked = [code for language, code in blocks if language in ("py", "python", "python3")]
    return marked or [code for language, code in blocks if not language]


def _before_closing(line: str, fence: str) -> str | None:
    """The code that shares a line with the closing fence. None if the line closes nothing."""
    code, found, rest = line.partition(fence)
    rest = rest.lstrip(fence[0])
    if not code.strip():
        return "" if found and not rest[:1].isalnum() else None
    return code if found and fence[0] == "`" and not rest.strip() else None
