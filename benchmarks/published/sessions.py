"""Ends rollouts in every way on an OpenEnv server with room for one session, and then checks that it still answers."""

import argparse
import asyncio
import collections
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks.processes import ROOT, clean_environment
from benchmarks.published import peers
from benchmarks.published.cases import enter_loopback_namespace
from envserver import AsyncClient
from tests.support.engine import Fail, Say, StandIn
from tests.support.server import Serve, wait_for

_URL = "http://127.0.0.1:8000"
_ENDS = ("finished", "deadline", "cancelled", "engine fault")
_AT_ONCE = 8


async def _model(body: dict[str, Any]) -> Say | Fail:
    """The rollout's seed says how it is to end. Each takes one step first, so it holds the session by then."""
    end = _ENDS[body["seed"]]
    if end != "finished" and body["messages"][-1]["role"] == "tool":
        if end == "engine fault":
            return Fail(403)
        await asyncio.Event().wait()
    return Say(tool_calls=[("act", {"amount": 1})])


async def _roll_out(client: AsyncClient, end: str, seconds: float) -> str:
    asked = client.rollouts([0], sampling={"seed": _ENDS.index(end)}, timeout=seconds if end == "deadline" else None)
    try:
        output = await asyncio.wait_for(anext(asked), seconds if end == "cancelled" else 300)
    except TimeoutError:
        return "cancelled" if end == "cancelled" else "stuck"
    return output.error.type if output.error else f"reward {output.reward}"


async def _run(address: str, count: int) -> tuple[collections.Counter[str], str]:
    draw, results = random.Random(0), collections.Counter[str]()
    plan = iter([(draw.choice(_ENDS), draw.uniform(0.01, 0.5)) for _ in range(count)])
    async with AsyncClient(address) as client:

        async def one_at_a_time() -> None:
            for end, seconds in plan:
                results.update([await _roll_out(client, end, seconds)])

        await asyncio.gather(*(one_at_a_time() for _ in range(_AT_ONCE)))
        return results, await _roll_out(client, "finished", 0)


def _is_up() -> bool:
    try:
        return bool(urllib.request.urlopen(f"{_URL}/health").read())
    except OSError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1000)
    count = parser.parse_args().rollouts
    peers.install()
    enter_loopback_namespace()
    command = [peers.GAMES / "bin/python", ROOT / "tests/envserver/published/samples/counter_server.py"]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, env=clean_environment(Path(home)) | {"PORT": "8000"}) as openenv,
        StandIn(_model) as engine,
    ):
        try:
            wait_for(_is_up)
            flags = ["--taskset.url", _URL, "--workers", 2, "--inference-url", engine.url, "--inference.client=chat"]
            with Serve("openenv", *flags) as server:
                began = time.monotonic()
                results, last = asyncio.run(_run(server.address, count))
        finally:
            openenv.kill()
    print(f"{count} rollouts in {time.monotonic() - began:.0f} s: {dict(results)}")
    print(f"{engine.aborted} were cut off while they held the session. The next rollout: {last}")
    sys.exit(last != "reward 0.5" or "stuck" in results or "ToolServerError" in results)


if __name__ == "__main__":
    main()
