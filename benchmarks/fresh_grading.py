"""Time a SWE rollout that makes one edit, graded in a fresh sandbox and in the agent's own."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from envserver.tasksets._harbor.sources import built_image
from tests.support.container_tasks import FIX, repository_image, row, saved
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker

FILL = """
for folder in $(seq {folders}); do
    mkdir part$folder && for file in $(seq 100); do seq $folder$file $(($folder$file + 900)) >part$folder/$file.py; done
done
git add . && git commit -qm more && git gc -q
"""


def image_with(files: int, folder: Path) -> str:
    (folder / "fill.sh").write_text(FILL.format(folders=files // 100))
    steps = "COPY fill.sh /\nRUN cd /testbed && bash -e /fill.sh"
    (folder / "Dockerfile").write_text(f"FROM {repository_image()}\n{steps}\n")
    return built_image(folder, 600)


async def measure(data: str, rounds: int) -> dict[str, float]:
    """Return each mode's median seconds for a rollout. The modes take turns."""
    edit = Say(tool_calls=[("bash", {"command": FIX})])
    times: dict[str, list[float]] = {"shared": [], "fresh": []}
    async with contextlib.AsyncExitStack() as stack:
        engine = stack.enter_context(StandIn(lambda body: "Done." if body["messages"][-1]["role"] == "tool" else edit))
        runs = {
            mode: await stack.enter_async_context(worker("swe-lego", engine.url, {"data": data, "grading": mode}))
            for mode in times
        }
        for _ in range(rounds):
            for mode, run in runs.items():
                began = time.perf_counter()
                [output] = await run()
                assert output.reward == 1, output
                times[mode].append(time.perf_counter() - began)
    return {mode: statistics.median(seconds) for mode, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    for files in (0, 5000):
        with tempfile.TemporaryDirectory() as name:
            image = image_with(files, Path(name))
            seconds = asyncio.run(measure(saved(Path(name), row("swe-lego", image)), rounds))
        shared, fresh = seconds["shared"], seconds["fresh"]
        print(f"{files} more files: shared {shared:.2f} s, fresh {fresh:.2f} s, {fresh / shared:.2f} times")


if __name__ == "__main__":
    main()
