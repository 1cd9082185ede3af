"""Formats untrusted text for a terminal, so that a model, a task or a peer cannot send it control codes."""

from collections.abc import Sequence


def one_line(text: str) -> str:
    """Joins the lines, and spells out control characters, so that none reaches the terminal."""
    joined = " ".join(line.strip() for line in text.strip().split("\n"))
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in joined)


def clipped(text: str, width: int = 160) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
