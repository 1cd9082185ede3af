"""Play every known shortcut and dodge on the container tasksets, with honest controls, in real containers."""

import argparse
import asyncio
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.shortcuts import PLAYS, TASKS, outputs_of


async def play_all(grading: str, tasks: list[str], matching: str, verbose: bool) -> int:
    """Print what was not scored as it should be, then the counts, and return how many that is."""
    counts: Counter[tuple[str, str]] = Counter()
    wrong = 0
    for task in tasks:
        if not (plays := [play for play in PLAYS if task in play.tasks and matching in f"{play.kind} {play.name}"]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            outputs = await outputs_of(plays, task, Path(folder), grading, at_once=2)
        for play, output in zip(plays, outputs, strict=True):
            result = "unscored" if output.error else "paid" if output.reward else "scored 0"
            counts[play.kind, result] += 1
            is_wrong = output.reward != play.reward
            wrong += is_wrong
            if is_wrong or verbose:
                why = output.error or output.info.get("failure", "")
                print(f"{'WRONG ' * is_wrong}{task}, {play.kind}, {play.name}: {result} {why!s:.150}", flush=True)
    for (kind, result), count in sorted(counts.items()):
        print(f"{kind}: {count} {result}")
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grading", choices=["fresh", "shared"], default="fresh")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("-k", default="", help="play only those whose kind or name holds this")
    parser.add_argument("-v", action="store_true", help="print every result, with its reason")
    options = parser.parse_args()
    sys.exit(1 if asyncio.run(play_all(options.grading, options.tasks, options.k, options.v)) else 0)


if __name__ == "__main__":
    main()
