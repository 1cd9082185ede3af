"""New weights, and the aborts that come with them."""

import asyncio

import pytest

from envserver import Client
from envserver.workers.inference.http import Http
from tests.engines.cued_model import write_cued_model
from tests.engines.talking import largest_gap, sampled, talk
from tests.support.server import Serve


@pytest.fixture
def other_weights(engine, tmp_path):
    yield write_cued_model(tmp_path, seed=1)
    engine.load_weights(engine.folder, "default")


@pytest.mark.needs("weights")
def test_rollouts_follow_new_weights_and_carry_their_version(engine, client, other_weights):
    # A caller's own salt is joined to the version's, and the engine has rules for the result.
    sampling = {"max_tokens": 4, "extra_body": {"cache_salt": "7"}}
    taskset = ("--taskset", "alphabet-sort", "--taskset.names", 2, "--taskset.turns", 2)
    with Serve(*taskset, *engine.flags(client)) as server, Client(server.address) as trainer:
        for version, folder in enumerate([engine.folder, other_weights], start=1):
            trainer.pause()
            engine.load_weights(folder, str(version))
            trainer.set_policy_version(version)
            trainer.resume()
            [output] = trainer.rollouts([0], sampling=sampling)  # the same prompt, so a stale prefix cache would show
            assert (output.error, output.policy_version) == (None, version)
            assert largest_gap(folder, output.branches[0]) < 1e-3
    assert largest_gap(engine.folder, output.branches[0]) > 0.1


@pytest.mark.needs("versions", "weights")
@pytest.mark.parametrize("client", ["chat", "tokens"])  # auto sends this call to chat, where vLLM 0.32 gives none
async def test_the_engine_s_own_version_labels_the_tokens(engine, client, other_weights):
    engine.load_weights(other_weights, "99")
    asks = {} if engine.speaks_sglang else {"return_weight_versions": True}  # as once a trainer has set a version
    assert (await talk(engine, client, "[ok]", extra_body=asks)).policy_version == 99


@pytest.mark.needs("aborts")
async def test_an_aborted_generation_is_never_taken_for_a_whole_one(engine, client, monkeypatch):
    replies, send = [], Http.send

    async def send_and_abort(self, url, body, *arguments, **options):
        """Abort long generations at growing intervals, until two have been cut short."""
        sending, wait = asyncio.ensure_future(send(self, url, body, *arguments, **options)), 0.05
        while not (await asyncio.wait([sending], timeout=wait))[0]:
            if body and "X-Envserver-Probe" not in arguments[0] and sum(b'"abort"' in each for each in replies) < 2:
                await asyncio.to_thread(engine.abort_all)
            wait *= 2
        replies.append(await sending)
        return replies[-1]

    monkeypatch.setattr(Http, "send", send_and_abort)
    retries = {"retries": {"model": {"first_wait": 0.01, "max_retries": 8}}}
    output = await talk(engine, client, "Count.", max_tokens=300, settings=retries)
    assert any(b'"abort"' in reply for reply in replies)
    assert [len(ids) for ids in sampled(output)] == [300]
    assert largest_gap(engine.folder, output.branches[0]) < 1e-3
