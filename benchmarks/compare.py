"""Compare envserver with `verifiers` and with a bare ZMQ-and-HTTP floor, against one instant inference stand-in."""

import argparse
import os
import platform
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.lineup import (
    ALIKE,
    CONTENDERS,
    ENVSERVER,
    FLOOR,
    LEAN_FLOOR,
    PROXY,
    PROXY_FLOOR,
    RELEASED,
    TOKENS,
    VERIFIERS,
    Contender,
)
from benchmarks.measuring import Load, alone, cpu_in_turns
from benchmarks.workload import Workload

_USUAL = (FLOOR, LEAN_FLOOR, PROXY_FLOOR, ENVSERVER, RELEASED, TOKENS, PROXY, ALIKE, VERIFIERS)


@dataclass(frozen=True)
class Trial:
    title: str
    load: Load
    contenders: tuple[Contender, ...] = _USUAL


TRIALS = {
    "short": Trial("one turn of 200 tokens", Load(Workload(200), 64), tuple(CONTENDERS.values())),
    "long": Trial("one turn of 8,000 tokens", Load(Workload(8000), 32)),
    "tools": Trial("20 turns of tool use, to 32k of context", Load(Workload(200, turns=20, words=1470), 8)),
    "code": Trial(
        "two turns around a run of Python", Load(Workload(200, turns=2), 16), (FLOOR, ENVSERVER, ALIKE, VERIFIERS)
    ),
    "slow": Trial(
        "one turn of 200 tokens that takes 10 s", Load(Workload(200), 10_000, 10), (FLOOR, ENVSERVER, VERIFIERS)
    ),
}
_BASELINES = (FLOOR, PROXY_FLOOR, RELEASED, VERIFIERS)
_MOST_FOR_PEER = 1000
"""Rollouts in flight. It needs minutes to start 10,000."""


def compare(load: Load, contenders: list[Contender], rounds: int, seconds: float) -> Table:
    peers_load = replace(load, concurrency=min(load.concurrency, _MOST_FOR_PEER))
    entries = [(contender, peers_load if contender is VERIFIERS else load) for contender in contenders]
    others = [alone(*entry, seconds) for entry in entries]
    cpu = dict(zip(contenders, cpu_in_turns(entries, rounds_for(load, rounds), seconds), strict=True))
    baselines = [baseline for baseline in _BASELINES if baseline in cpu] or contenders[:1]
    table = Table("", "CPU ms", *(f"to {baseline.name}" for baseline in baselines), *others[0], box=box.MARKDOWN)
    for (contender, own), figures in zip(cpu.items(), others, strict=True):
        ratios = ["" if baseline is contender else with_range(own, cpu[baseline], _ratio) for baseline in baselines]
        table.add_row(contender.name, figure(statistics.median(own)), *ratios, *map(figure, figures.values()))
    return table


def rounds_for(load: Load, rounds: int) -> int:
    """A turn of slow rollouts takes most of a minute."""
    return min(rounds, 3) if load.delay else rounds


def with_range(values: list[float], baselines: list[float], spell: Callable[[float], str]) -> str:
    """The median of the rounds' ratios, and the range of their middle half."""
    ratios = [value / baseline for value, baseline in zip(values, baselines, strict=True)]
    low, median, high = map(spell, statistics.quantiles(ratios, method="inclusive"))
    return f"{median} ({low} to {high})"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.75 else f"1/{1 / ratio:.1f}"


def machine() -> str:
    return f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=15, metavar="N")
    parser.add_argument("--seconds", type=float, default=1.0, help="roughly how long a turn takes")
    args, console = parser.parse_args(), Console(highlight=False, width=200)
    for name in args.workloads:
        trial = TRIALS[name]
        contenders = [contender for contender in trial.contenders if contender.name in args.contenders]
        for contender in contenders:
            contender.prepare()
        if contenders:
            table = compare(trial.load, contenders, args.rounds, max(0.1, args.seconds))
            console.print(f"{name}: {trial.title}; {trial.load.concurrency:,} in flight; {machine()}", table)


if __name__ == "__main__":
    main()
