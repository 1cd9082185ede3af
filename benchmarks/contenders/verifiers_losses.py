"""Reports while rollouts are in flight, so that a worker is killed under them, then counts those never answered."""

import asyncio
import json

from benchmarks.contenders.verifiers_client import Trainer
from benchmarks.job import Job, Report

TIMEOUT = 30


async def main() -> None:
    trainer = Trainer(Job.from_argument())
    count = trainer.job.concurrency
    for _ in range(2):  # until both workers are warm
        await trainer.run(2 * count)
    in_flight = [asyncio.create_task(trainer.roll_out(number)) for number in range(count)]
    await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
    print(json.dumps(vars(Report([], 0))), flush=True)
    _, lost = await asyncio.wait(in_flight, timeout=TIMEOUT)
    later = [asyncio.create_task(trainer.roll_out(number)) for number in range(count)]
    _, lost_later = await asyncio.wait(later, timeout=TIMEOUT)
    print(f"no reply in {TIMEOUT} s to {len(lost)} of {count} in flight, nor to {len(lost_later)} of the next {count}")


if __name__ == "__main__":
    asyncio.run(main())
