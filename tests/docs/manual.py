"""The manual's example blocks, read from its pages."""

import contextlib
import itertools
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS]}
"""Each page by its file name alone, so that a page can move between folders."""
ENGINE, SERVER = "http://127.0.0.1:8000/v1", "tcp://127.0.0.1:5000"
"""The addresses that the pages use. A test puts its own in their place."""

_FENCED_OR_INDENTED = re.compile(r"^ *```([\w ]*)\n((?:.*\n)*?) *```|(?<=\n\n)((?:    .*\n)+)", re.M)


class Block(NamedTuple):
    page: str
    language: str
    text: str


BLOCKS = [
    Block(page, language, textwrap.dedent(fenced or indented))
    for page, path in PAGES.items()
    for language, fenced, indented in _FENCED_OR_INDENTED.findall(path.read_text())
]


def example(page, words):
    """The one block of the page that holds these words. Give both as literals: test_pages.py looks for the calls."""
    found = [block.text for block in BLOCKS if block.page == page and words in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {words!r}"
    return found[0]


def swap(text, replacements):
    for old, new in replacements.items():
        assert old in text, f"the example no longer has {old!r}"
        text = text.replace(old, str(new))
    return text


def commands(text):
    """The words of each command in a shell block. In a transcript, only the lines after a `$` are commands."""
    text = text.replace("\\\n", " ")
    found = []
    for line in re.findall(r"^\$ (.*)", text, re.M) or text.splitlines():
        words = shlex.split(line.replace(".venv/bin/", "").partition(" > ")[0], comments=True)
        found += [
            list(run) for is_joint, run in itertools.groupby(words, {"&&", "&", ";", "|"}.__contains__) if not is_joint
        ]
    return found


def shell_commands(block):
    if block.language in ("sh", "console", ""):
        with contextlib.suppress(ValueError):  # an open quote: it is prose
            return commands(block.text)
    return []
