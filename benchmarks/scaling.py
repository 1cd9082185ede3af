"""How the CPU cost of a token or a rollout grows at ten times the tokens, the turns or the concurrency."""

import argparse
from dataclasses import dataclass, replace

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.compare import TRIALS, machine, rounds_for, with_range
from benchmarks.lineup import ENVSERVER, FLOOR
from benchmarks.measuring import Load, cpu_in_turns
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Step:
    title: str
    usual: Load
    tenfold: Load
    unit: str
    """Unless it is a rollout, a tenfold rollout has ten times as many."""


_SHORT, _LONG, _TOOLS, _SLOW = (TRIALS[name].load for name in ("short", "long", "tools", "slow"))
STEPS = {
    "tokens": Step("8,000 to 80,000 tokens", _LONG, replace(_LONG, workload=Workload(80_000)), "token"),
    "turns": Step("20 to 200 turns, within 32k", _TOOLS, replace(_TOOLS, workload=Workload(30, 200, 130)), "turn"),
    "context": Step(
        "20 to 200 turns, 32k to 330k", _TOOLS, replace(_TOOLS, workload=Workload(200, 200, 1470)), "token"
    ),
    "concurrency": Step("64 to 640 in flight", _SHORT, replace(_SHORT, concurrency=640), "rollout"),
    "slow": Step("1,000 to 10,000 slow in flight", replace(_SLOW, concurrency=1000), _SLOW, "rollout"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=7, metavar="N")
    args, contenders = parser.parse_args(), [ENVSERVER, FLOOR]
    table = Table("step", "cost of each", *(contender.name for contender in contenders), box=box.MARKDOWN)
    ENVSERVER.prepare()
    for step in (STEPS[name] for name in args.steps):
        entries = [(contender, load) for contender in contenders for load in (step.usual, step.tenfold)]
        cpu = cpu_in_turns(entries, rounds_for(step.usual, args.rounds), seconds=1)
        units = 1 if step.unit == "rollout" else 10
        growths = [
            with_range(tenfold, [units * each for each in usual], lambda ratio: f"{ratio - 1:+.0%}")
            for usual, tenfold in zip(cpu[::2], cpu[1::2], strict=True)
        ]
        table.add_row(step.title, step.unit, *growths)
    Console(highlight=False, width=200).print(machine(), table)


if __name__ == "__main__":
    main()
