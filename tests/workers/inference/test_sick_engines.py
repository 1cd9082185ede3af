"""Replicas that hang, slow down or fail, and engines that stall: at the default settings, in virtual time."""

import asyncio
import contextlib
import itertools
import json
import math
import random
import time

import pytest

from envserver.protocol.catalog import Endpoint
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.inference.calls import ModelRequest
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import HttpFailure
from envserver.workers.timing.time_limit import TimeLimit
from tests.support.virtual_time import run_in_virtual_time

PER_TOKEN = 0.02


class Engine:
    """Samples as many tokens as the prompt says, for `batch` calls at a time."""

    def __init__(self, batch=1000):
        self.fault, self.stalled_until = None, 0
        self.open = self.cut_off = 0
        self._batch = asyncio.Semaphore(batch)

    async def answer(self, path, body, is_probe):
        if path == "metrics":
            is_sampling = self.open and not self.fault and time.monotonic() > self.stalled_until
            return b"vllm:generation_tokens_total{} %f" % (time.monotonic() if is_sampling else 0)
        if self.fault == "failing" and not is_probe:
            await asyncio.sleep(0.001)
            raise HttpFailure("HTTP 500", 500)
        tokens = 1 if is_probe else int(body["messages"][0]["content"])
        self.open += 1
        try:
            async with self._batch:
                await asyncio.sleep(tokens * PER_TOKEN * (20 if self.fault == "slow" else 1))
            await asyncio.sleep(self.stalled_until - time.monotonic())
            while self.fault == "down" or (self.fault == "stalled" and not is_probe):
                await asyncio.sleep(1)
        except asyncio.CancelledError:
            self.cut_off += not is_probe
            raise
        finally:
            self.open -= 1
        usage = {"prompt_tokens": 10, "completion_tokens": tokens}
        return json.dumps({"choices": [{"message": {}, "finish_reason": "stop"}], "usage": usage}).encode()


class Network:
    def __init__(self, engines):
        self.engines = {f"http://127.0.0.1:{port}/": engine for port, engine in enumerate(engines, 1)}

    async def send(self, url, body, headers, timeout):
        [(root, engine)] = [item for item in self.engines.items() if url.startswith(item[0])]
        try:
            async with asyncio.timeout(timeout):
                return await engine.answer(url.removeprefix(root), body, "X-Envserver-Probe" in headers)
        except TimeoutError:
            raise HttpFailure("no reply") from None


@contextlib.asynccontextmanager
async def connected(*engines):
    network = Network(engines)
    inference = Inference(RolloutConfig(inference_url=",".join(network.engines)), network)
    await inference.connect(Endpoint("model", token_ids=False))
    try:
        yield inference
    finally:
        inference.replicas.close()


async def ask(inference, tokens, session="", limit=None):
    request = ModelRequest("model", [{"role": "user", "content": str(tokens)}], Sampling(), session_id=str(session))
    await inference.generate(request, limit or TimeLimit(None))


@contextlib.asynccontextmanager
async def traffic(inference, slots, lengths):
    """Keeps the slots busy with groups of four, and yields a list of the calls that have ended. Any error is raised."""
    numbers, ended = itertools.count(), []

    async def slot():
        for number in numbers:
            await ask(inference, lengths(), number // 4)
            ended.append(number)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(slot()) for _ in range(slots)]
        yield ended
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize("fault", ["down", "stalled", "slow", "failing"])
@pytest.mark.parametrize("batch", [16, 1000])
def test_a_sick_replica_costs_little_is_named_and_is_used_again_once_it_is_well(fault, batch):
    async def main():
        engines, draw = [Engine(batch) for _ in range(3)], random.Random(0)
        async with connected(*engines) as inference, traffic(inference, 48, lambda: draw.randint(50, 150)) as ended:
            await asyncio.sleep(20)
            assert not inference.replicas.sick()
            engines[0].fault = fault
            await asyncio.sleep(30 if fault != "slow" else 60)  # its first slow answers take 40 s
            ended.clear()
            await asyncio.sleep(40)
            assert len(ended) / 40 >= 0.9 * min(48, 2 * batch) / (100 * PER_TOKEN)
            assert inference.replicas.sick() == {"http://127.0.0.1:1/v1": fault}
            engines[0].fault = None
            await asyncio.sleep(90)
            assert not inference.replicas.sick() and engines[0].open >= 8

    run_in_virtual_time(main)


@pytest.mark.parametrize("batch", [4, 1000])
def test_long_generations_are_not_cut_off_even_when_a_probe_queues_behind_them(batch):
    async def main():
        engines, draw = [Engine(batch), Engine()], random.Random(0)
        async with connected(*engines) as inference:
            await asyncio.gather(*(ask(inference, 5000, session) for session in range(16)))
            async with traffic(inference, 16, lambda: 8000 if draw.random() < 0.1 else 100):
                await asyncio.sleep(400)
                assert [engine.cut_off for engine in engines] == [0, 0]

    run_in_virtual_time(main)


def test_replicas_that_are_all_frozen_for_a_weight_update_keep_their_calls():
    async def main():
        engines = [Engine(), Engine()]
        async with connected(*engines) as inference:
            for seconds in range(15, 60, 4):
                for engine in engines:
                    engine.stalled_until = time.monotonic() + seconds
                await asyncio.gather(*(ask(inference, 100, session) for session in range(16)))
        assert [engine.cut_off for engine in engines] == [0, 0]

    run_in_virtual_time(main)


async def turns_within(inference, seconds, most=math.inf):
    """Counts the calls of 50 tokens, a second each, that a policy makes before its limit ends it."""
    turns = 0
    with contextlib.suppress(TimeoutError):
        async with TimeLimit(seconds) as limit:
            while turns < most:
                held_at = limit.hold()
                await ask(inference, 50, limit=limit)
                limit.release(held_at)
                await asyncio.sleep(0.001)
                turns += 1
    return turns


@pytest.mark.parametrize("earlier_calls", [0, 20])
def test_a_stall_is_not_the_policys_time_even_if_it_holds_up_the_first_hundreds_of_calls(earlier_calls):
    async def main():
        async with connected(engine := Engine()) as inference:
            await turns_within(inference, 1000, earlier_calls)
            for _ in range(2):
                engine.stalled_until = time.monotonic() + 600
                assert set(await asyncio.gather(*(turns_within(inference, 5, 3) for _ in range(300)))) == {3}

    run_in_virtual_time(main)


def test_the_limit_still_ends_a_policy_that_never_stops():
    async def main():
        async with connected(Engine()) as inference:
            assert 30 <= await turns_within(inference, 30.5) <= 33  # a few calls go by before the pace is known
            assert await turns_within(inference, 30.5) == 30

    run_in_virtual_time(main)
