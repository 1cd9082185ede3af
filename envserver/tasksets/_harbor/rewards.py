"""Reads the reward that a Harbor task's test script wrote, and finds the signs that something else wrote it."""

import json
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from envserver import Runtime
from envserver.tasksets._containers.commands import CommandFailed, read_if_there
from envserver.tasksets._containers.taskset import Verdict
from envserver.tasksets._containers.watching import Testimony

_LARGEST_FILE = 2**16
_MENTION = re.compile(rb"""(?:echo ["']?([01])["']? *> *["']?/logs/verifier/)?reward\.(?:txt|json)""")


async def read_verdict(runtime: Runtime) -> Verdict:
    named = await read_if_there(runtime, "/logs/verifier/reward.json", _LARGEST_FILE)
    single = await read_if_there(runtime, "/logs/verifier/reward.txt", _LARGEST_FILE)
    if not (rewards := _rewards(named or single or b"")):
        raise CommandFailed(f"test.sh wrote {(named or single or b'')[:100]!r}, which is not a reward")
    reward = _overall(rewards)
    other = _rewards(single) if named and single else None
    is_above = other and reward > _overall(other) + 0.01  # one file may be rounded
    return Verdict(reward, ["reward.json is above reward.txt"] if is_above else [], {"rewards": rewards})


def is_all_or_nothing(script: Path) -> bool:
    """Say whether a test script writes its reward as Harbor's template does, with `echo 1` and `echo 0` alone."""
    return script.is_file() and set(_MENTION.findall(script.read_bytes())) == {b"0", b"1"}


def add_testimony(verdict: Verdict, seen: Testimony, pays_all_or_nothing: bool) -> None:
    """Add the signs of tampering. A failure is not named, since a script may allow some tests to fail."""
    failures = ("failed", "did not run")
    verdict.doubts += seen.doubts + [f"{name} {did}" for name, did in seen.not_passed if did not in failures]
    verdict.doubts += ["no test ran"] * (seen.saw_pytest and not seen.tests_run)
    signs = verdict.doubts if pays_all_or_nothing else verdict.shortfalls
    signs += {f"a test {did}": None for _, did in seen.not_passed if did in failures}


def _overall(rewards: dict[str, float]) -> float:
    return rewards["reward"] if "reward" in rewards else fmean(rewards.values())


def _rewards(data: bytes) -> dict[str, float]:
    """Read a number, or the numbers of a JSON object, whose notes are passed over. Anything else gives none."""
    try:
        given = json.loads(data) if _number(data) is None else {"reward": data}
    except (ValueError, RecursionError):
        return {}
    if not isinstance(given, dict):
        return {}
    rewards = {name: number for name, value in given.items() if (number := _number(value)) is not None}
    is_whole = "reward" in rewards or not ("reward" in given or None in given.values())
    return rewards if is_whole and math.isfinite(sum(rewards.values())) else {}


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (ValueError, TypeError):
        return None
