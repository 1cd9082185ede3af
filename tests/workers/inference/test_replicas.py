import asyncio
import threading

import pytest

from envserver import ConfigError
from envserver.protocol.catalog import Endpoint
from envserver.protocol.policy import PolicyState
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import TokenError
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.inference.versions import EngineSpan, Labels, for_version
from tests.support.engine import Fail, StandIn, _error, vllm_refusal
from tests.support.rollouts import rollout, worker
from tests.support.updates import TURNS, Chat


def sessions(engine):
    return {call.headers["X-Session-ID"] for call in engine.calls}


async def test_a_group_stays_on_one_replica_and_moves_only_while_that_one_is_down():
    with StandIn() as first, StandIn() as second:
        async with worker(Chat, [first.url, second.url]) as run:

            async def rewards():
                first.calls.clear()
                second.calls.clear()
                return {
                    output.reward for group in await asyncio.gather(*(run(n=2) for _ in range(24))) for output in group
                }

            assert await rewards() == {TURNS}
            assert sessions(first) and sessions(second) and not sessions(first) & sessions(second)
            first.stop()
            assert await rewards() == {TURNS}
            assert len(second.calls) == 24 * 2 * TURNS
            first.start()
            while not first.calls:
                assert await rewards() == {TURNS}


async def test_a_replica_may_be_down_at_the_start_but_may_not_serve_something_else():
    with StandIn() as first, StandIn(max_model_len=500) as second:
        with pytest.raises(ConfigError, match="not alike"):
            await rollout(Chat, f"{first.url}, {second.url}")
        first.stop()
        assert (await rollout(Chat, f"{first.url}, {second.url}")).reward == TURNS


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ([("default", 0, 2), ("4", 2, 5)], [(3, 0, 2), (4, 2, 5)]),
        ([("4", 0, 0), (5, 0, 5)], [(5, 0, 5)]),
        ([("4", 0, 4)], [(3, 0, 5)]),
        ([("4", 0, 2), ("5", 3, 5)], [(3, 0, 5)]),
        ([("4", 0, 9), ("5", 9, 5)], [(3, 0, 5)]),
        ([], [(3, 0, 5)]),
    ],
)
def test_an_engines_spans_are_used_only_where_they_make_sense(reported, expected):
    assert Labels().spans([EngineSpan(*span) for span in reported], 5, at_start=3) == expected


def test_an_engine_that_is_back_on_its_first_weights_is_not_labelled_as_current():
    labels = Labels()
    labels.spans([EngineSpan("7", 0, 1)], 1, at_start=7)
    assert labels.spans([EngineSpan("default", 0, 1)], 1, at_start=0) == [(0, 0, 1)]  # it began before the update
    with pytest.raises(TokenError, match="restarted"):
        labels.spans([EngineSpan("default", 0, 1)], 1, at_start=7)


class Refusing(StandIn):
    """While `status` is set it refuses everything, probes too."""

    status = None

    async def _chat(self, request):
        return _error(Fail(self.status)) if self.status else await super()._chat(request)


async def rewards_of(run, count=16):
    return [output.reward for [output] in await asyncio.gather(*(run() for _ in range(count)))]


async def test_a_frozen_replica_loses_its_calls_to_the_others():
    thaw = threading.Event()
    with StandIn(lambda body: thaw.wait() and "late") as frozen, StandIn() as healthy:
        try:
            async with worker(Chat, [frozen.url, healthy.url], inference={"health_wait": 2}) as run:
                assert await rewards_of(run) == [TURNS] * 16
                assert (len(frozen.calls), len(healthy.calls)) == (1, 16 * TURNS)
        finally:
            thaw.set()


async def test_a_replica_that_refuses_everything_is_left_out():
    with Refusing() as broken, StandIn() as healthy:
        async with worker(Chat, [broken.url, healthy.url]) as run:
            broken.status = 404
            assert await rewards_of(run) == [TURNS] * 16


async def test_a_spell_of_rate_limiting_does_not_use_up_the_retries():
    with Refusing() as engine:
        async with worker(Chat, engine.url, retries={"model": {"max_retries": 1, "first_wait": 0}}) as run:
            engine.status = 429
            asyncio.get_running_loop().call_later(1, setattr, engine, "status", None)
            assert await rewards_of(run) == [TURNS] * 16


async def test_a_worker_whose_key_is_refused_does_not_join():
    with Refusing() as engine:
        engine.status, http = 401, Http()
        with pytest.raises(ConfigError, match="refuses this host's key"):
            await Inference(RolloutConfig(inference_url=engine.url), http).connect(Endpoint("stand-in", True))
        await http.close()


async def test_a_missing_key_names_its_variable(monkeypatch):
    class Guarded(StandIn):
        async def _models(self, request):
            return _error(Fail(401))

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Guarded() as engine, pytest.raises(ConfigError, match="set OPENAI_API_KEY"):
        await rollout(Chat, engine.url)


@pytest.mark.parametrize("salt", ["7", "a/b@c", "x" * 128])
def test_a_caller_s_salt_and_the_version_s_make_one_that_vllm_takes(salt):
    sampling, endpoint = Sampling(extra_body={"cache_salt": salt}), Endpoint("model", True)
    joined = [for_version(sampling, PolicyState(1, salt=own), endpoint).extra_body for own in ("1-ab-0", "2-ab-0")]
    assert joined[0] != joined[1] and not vllm_refusal(joined[0], 1, 1, 9)
