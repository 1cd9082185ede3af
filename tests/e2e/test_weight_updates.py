"""Asynchronous RL: the weights change while multi-turn rollouts are under way."""

import contextlib
import os
import threading
import time

import pytest

from envserver import AsyncClient, Client, RequestError
from tests.e2e.echo import EchoEngine, serve
from tests.support.server import free_address, wait_for
from tests.support.token_engine import logprob, write_tokenizer
from tests.support.updates import TURNS, UpdatingEngine, letter, mislabelled, serve_chat, update_weights


@pytest.mark.parametrize(("how", "kind"), [("drain", "vllm"), ("abort", "vllm"), ("abort", "sglang"), ("keep", "vllm")])
def test_no_rollout_restarts_and_every_token_has_its_version(tmp_path, meanwhile, how, kind):
    with (
        UpdatingEngine(write_tokenizer(tmp_path), kind, reports_spans=how == "keep", step=0.05) as engine,
        serve_chat(engine, "--retries.model.max-retries", "0") as server,
        Client(server.address) as client,
    ):
        client.set_policy_version(0)
        reader = meanwhile(client.rollouts(range(12), max_in_flight=6, sampling={"max_tokens": 7}))
        for _ in range(4):
            wait_for(lambda: engine.open or reader.done())
            time.sleep(0.12)
            update_weights(client, engine, how)
        outputs = reader.result()
    assert [(output.reward, output.attempt, output.is_truncated) for output in outputs] == [(TURNS, 1, False)] * 12
    assert not any(map(mislabelled, outputs))
    spans_update = False
    for output in outputs:
        [branch] = output.branches
        ids = branch.token_ids.tolist()
        assert all(branch.logprobs[at] == logprob(ids, at) for at, sampled in enumerate(branch.loss_mask) if sampled)
        assert letter(output.policy_version) == ids[output.trajectory[0].start]
        spans_update |= any(len(set(ids[turn.start : turn.end - 1])) > 1 for turn in output.trajectory)
    assert spans_update == (how != "drain")
    versions = [salt.partition("-")[0] for salt in {call.body["cache_salt"] for call in engine.calls}]
    assert len(versions) == len(set(versions))
    assert set(versions) >= {"0", "4"}


@pytest.fixture
def engine(tmp_path):
    with UpdatingEngine(write_tokenizer(tmp_path)) as engine:
        yield engine


def test_a_pause_costs_the_policy_no_time_and_staleness_is_limited(engine, meanwhile):
    with serve_chat(engine, "--timeout.rollout", "2") as server, Client(server.address) as client:
        engine.running.clear()
        readers = [meanwhile(client.rollouts([0], max_staleness=limit)) for limit in (None, 2, 1)]
        wait_for(lambda: engine.open == 3)
        client.pause(drain=False)
        engine.running.set()
        time.sleep(2.5)
        assert (len(engine.calls), client.status().bottleneck) == (3, "trainer")
        client.set_policy_version(2)
        client.resume()
        [unlimited], [allowed], [stale] = (reader.result() for reader in readers)
        assert (unlimited.reward, unlimited.is_truncated, allowed.reward) == (TURNS, False, TURNS)
        assert (stale.reward, stale.error.type, len(stale.trajectory)) == (None, "StaleRollout", 1)

        waiting = client.rollouts([0, 1], max_staleness=0)
        assert next(waiting).reward == TURNS
        wait_for(lambda: not client.status().running)
        client.set_policy_version(3)
        assert next(waiting).error.type == "StaleRollout"
        with pytest.raises(RequestError, match="version"):
            client.set_policy_version(-1)


def test_tenants_pause_and_number_their_own_models(meanwhile):
    with EchoEngine() as engine, serve(engine) as server, Client(server.address) as one, Client(server.address) as two:
        one.pause(model="lora-a")
        held = meanwhile(two.rollouts([0], model="lora-a"))
        two.set_policy_version(5, model="lora-b")
        two.resume()
        [other] = two.rollouts([1], model="lora-b", max_staleness=0)
        assert (other.reward, other.policy_version) == (1, 5)
        assert [call.body["model"] for call in engine.calls] == ["lora-b"]
        assert {model: policy.paused for model, policy in one.status().models.items()} == {
            "lora-a": True,
            "lora-b": False,
        }
        one.set_policy_version(2, model="lora-a")
        one.resume(model="lora-a")
        assert [output.policy_version for output in held.result()] == [2]
        with pytest.raises(RequestError, match="model"):
            one.pause(model="")


def test_a_restarted_broker_waits_for_a_trainer_that_it_cannot_hear(meanwhile, tmp_path):
    flags = ("--bind", address := free_address(), "--broker.client-lease", "3600")
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with EchoEngine() as engine, contextlib.ExitStack() as stack:
        with serve(engine, *flags, env=env):
            trainer = stack.enter_context(Client(address))
            trainer.set_policy_version(7)
            trainer.pause()
            stack.callback((thawed := threading.Event()).set)
            trainer._connection.post(lambda _: thawed.wait())  # as when the trainer holds the GIL
        with serve(engine, *flags, env=env), Client(address) as newcomer:
            reader = meanwhile(newcomer.rollouts(range(4)))
            wait_for(lambda: newcomer.status().running == 4 and "restarted" in newcomer.status().diagnosis)
            thawed.set()
            trainer.pause()
            assert not engine.calls
            trainer.resume()
            assert [output.policy_version for output in reader.result()] == [7] * 4


async def test_the_version_outlives_a_broker_and_a_pause_does_not_outlive_its_trainer(engine):
    flags = ("--bind", address := free_address(), "--broker.client-lease", "3600")
    async with AsyncClient(address) as trainer:
        with serve_chat(engine, *flags):
            await trainer.set_policy_version(7)
        with serve_chat(engine, *flags):
            assert (await anext(trainer.rollouts([0]))).policy_version == 7
            await trainer.pause()
            await trainer.close()
            with Client(address) as other:
                assert next(other.rollouts([0])).policy_version == 7
                other.set_policy_version(7)  # another run's seventh weights
                next(other.rollouts([0]))
    assert len({call.body["cache_salt"] for call in engine.calls}) == 2
