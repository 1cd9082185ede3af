"""Reads a file of links between articles: SNAP's links.tsv, or a copy that a spreadsheet has saved."""

import csv
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote

from envserver import ConfigError
from envserver.tasksets._shared.files import read_text

Graph = dict[str, list[str]]
"""The articles that each article links to."""

_HEADINGS = (("linksource", "linktarget"), ("source", "target"), ("from", "to"))
_HEADER_WITHIN = 10


def as_title(name: str) -> str:
    return unquote(name).replace("_", " ").strip()


def read_links(path: Path) -> Graph:
    """Read the links between articles. With no header to name the columns, a line is a source and a target."""
    rows = list(_rows(path))
    header = next((at for at, (_, cells) in enumerate(rows[:_HEADER_WITHIN]) if _columns(cells)), None)
    links = _bare_links(path, rows) if header is None else _headed_links(path, rows[header:])
    graph: dict[str, set[str]] = {}
    for source, target in links:
        graph.setdefault(as_title(source), set()).add(as_title(target))
    return {title: sorted(targets) for title, targets in sorted(graph.items())}


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line that is not blank or a comment."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        delimiter = next((mark for mark in "\t;|" if mark in line), ",")  # SNAP's names have these encoded
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        except csv.Error as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        if any(cells) and not cells[0].startswith(("#", "```")):
            yield number, cells


def _columns(cells: list[str]) -> tuple[int, int] | None:
    """Return the positions of the source and target columns, or None if this line is no header."""
    keys = [re.sub(r"[\s_-]", "", cell).lower() for cell in cells]
    return next(((keys.index(a), keys.index(b)) for a, b in _HEADINGS if a in keys and b in keys), None)


def _headed_links(path: Path, rows: list[tuple[int, list[str]]]) -> list[list[str]]:
    header = rows[0][1]
    columns = _columns(header) or ()
    return [
        _link(path, number, [cell for at in columns for cell in cells[at : at + 1]])
        for number, cells in rows
        if cells != header
    ]


def _bare_links(path: Path, rows: list[tuple[int, list[str]]]) -> list[list[str]]:
    links = [_link(path, number, cells) for number, cells in rows]
    source_runs, target_runs = (sum(1 for _ in groupby(link[at] for link in links)) for at in (0, 1))
    if target_runs < source_runs:  # SNAP lists each source's links together
        raise ConfigError(
            f"{path} is grouped more by its second column than its first, so its columns may be swapped; "
            "add a header that calls them source and target"
        )
    return links


def _link(path: Path, number: int, cells: list[str]) -> list[str]:
    names = [cell for cell in cells if cell]
    if len(names) != 2:
        found = ", ".join(repr(name[:40]) for name in names[:5]) or "none"
        raise ConfigError(f"{path}, line {number}: a link is two names, a source and a target, not {found}")
    return names
