"""Grades real solutions, and questions that are handed back, on GSM8K and MATH-500.

python -m benchmarks.graders GSM8K_FILE MATH_FILE
"""

import json
import signal
import sys
from pathlib import Path

from envserver.tasksets._answers.equivalence import is_correct, warm_up
from envserver.tasksets._answers.latex import formulas
from envserver.tasksets._answers.numbers import final_number, gold_number
from envserver.tasksets.math import SECONDS_TO_COMPARE


def rows(path: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


class OutOfTime(BaseException):
    """Not an Exception, which the grader would catch."""


def out_of_time(*_: object) -> None:
    raise OutOfTime


def is_paid(reply: str, row: dict[str, str]) -> bool:
    """Grade a reply within the CPU time that the taskset allows."""
    signal.signal(signal.SIGVTALRM, out_of_time)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_TO_COMPARE, 1)
    try:
        return is_correct(reply, row["answer"], row["problem"])
    except OutOfTime:
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main(gsm8k_file: str, math_file: str) -> None:
    warm_up()
    sums, problems = rows(gsm8k_file), rows(math_file)
    for name, column in (("the reference solution", "answer"), ("the question", "question")):
        paid = sum(
            final_number(row[column], None, row["question"]) == gold_number(row["answer"].rpartition("####")[2].strip())
            for row in sums
        )
        print(f"GSM8K, {name}: {paid} of {len(sums)} score 1")
    longest = [max(formulas(row["problem"]), key=len, default="") for row in problems]
    replies = {
        "the reference solution": [row["solution"] for row in problems],
        "the question": [row["problem"] for row in problems],
        "its longest formula": [f"\\boxed{{{formula}}}" for formula in longest],
        "that formula +0": [f"\\boxed{{{formula}+0}}" for formula in longest],
    }
    for name, texts in replies.items():
        paid_rows = [
            number for number, (row, text) in enumerate(zip(problems, texts, strict=True)) if is_paid(text, row)
        ]
        which = f" (rows {paid_rows})" if 0 < len(paid_rows) < 20 else ""
        print(f"MATH, {name}: {len(paid_rows)} of {len(problems)} score 1{which}")


if __name__ == "__main__":
    main(*sys.argv[1:])
