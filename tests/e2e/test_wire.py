"""docs/reference/wire.md is enough to use a real server."""

import contextlib
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
import zmq

from tests.e2e.echo import EchoEngine, serve
from tests.e2e.wire_client import VERSION, WireClient, tokens
from tests.support.server import Command, free_address

ECHO = "tasksets"


@pytest.fixture(scope="module")
def shared():
    with EchoEngine() as engine, serve(engine) as server:
        yield engine, server.address


@pytest.fixture
def engine(shared):
    shared[0].calls.clear()
    shared[0].gate.set()
    return shared[0]


@pytest.fixture
def client(shared):
    with WireClient(shared[1]) as client:
        yield client


def assert_exact(rollouts, calls):
    expected = []
    for call in calls:
        zeros = [0] * len(call.prompt_ids)
        expected.append((call.prompt_ids + call.token_ids, zeros + [1] * len(call.token_ids), zeros + call.logprobs))
    assert sorted(tokens(branch) for rollout in rollouts for branch in rollout["branches"]) == sorted(expected)


def test_the_client_loads_nothing_of_ours():
    code = "import sys, tests.e2e.wire_client; assert not {'envserver', 'msgspec'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_exact_tokens(client, engine):
    assert client.info()["tasksets"][ECHO]["size"] == 1000
    answer = client.answer(client.run(ECHO, 7, {"sampling": {"temperature": 0.5}}, n=3, first=2, group="a1"))
    rollouts = answer["rollouts"]
    assert [rollout["rollout_id"] for rollout in rollouts] == ["a1-2", "a1-3", "a1-4"]
    assert {(r["group_id"], r["example_id"], r["task"], r["reward"]) for r in rollouts} == {("a1", 7, ECHO, 1.0)}
    assert [call.body["temperature"] for call in engine.calls] == [0.5] * 3
    assert_exact(rollouts, engine.calls)


def test_an_inline_task_and_a_state_column(client):
    payload = {"task": {"prompt": "héllo"}, "state_columns": ["odd"]}
    [rollout] = client.answer(client.run(ECHO, -5, payload, inline=True))["rollouts"]
    assert (rollout["example_id"], rollout["completion"][0]["content"]) == (-5, "héllo")
    assert rollout["state"]["odd"]["when"] == "/tmp"


@pytest.mark.parametrize(
    ("code", "taskset", "example_id", "fields"),
    [
        ("unknown_taskset", "nothing", 0, {}),
        ("unknown_example", ECHO, 1000, {}),
        ("unknown_example", ECHO, -1, {}),
        ("bad_n", ECHO, 0, {"n": 0}),
        ("bad_n", ECHO, 0, {"n": 1025}),
        ("malformed", ECHO, "seven", {}),
        ("malformed", ECHO, 0, {"group": "g" * 257}),
        ("too_large", ECHO, 0, {"payload": {"model": "m" * 2**24}}),
    ],
)
def test_a_refused_request(client, code, taskset, example_id, fields):
    answer = client.answer(client.run(taskset, example_id, **fields))
    assert (answer["type"], answer["code"]) == ("refused", code)
    assert client.answer(client.run(ECHO, 0))["rollouts"][0]["reward"] == 1


@pytest.mark.parametrize(
    ("code", "frames"),
    [
        ("version", [b"envserver/2", msgpack.packb([{"type": "getinfo"}])]),
        ("malformed", [VERSION]),
        ("malformed", [VERSION, b"\xc1"]),
        ("malformed", [VERSION, msgpack.packb([{"type": "novelty"}])]),
        ("malformed", [VERSION, msgpack.packb([{"type": "getinfo"}]), msgpack.packb({})]),
    ],
)
def test_a_refused_envelope(client, code, frames):
    client.socket.send_multipart(frames)
    refusal = client.until(lambda: client.latest.get("refused"))
    assert (refusal["code"], refusal.get("id")) == (code, None)


def test_unknown_fields_are_ignored(client):
    client.send({"type": "getstatus", "novelty": 1})
    assert client.until(lambda: client.latest.get("statusreply"))["status"]["workers"]
    assert "refused" not in client.latest


def test_a_bad_payload_has_an_error_and_no_reward(client):
    rollouts = client.answer(client.run(ECHO, 0, {"samplign": {}}, n=2))["rollouts"]
    assert [(r.get("reward"), r["errors"][-1]["type"]) for r in rollouts] == [(None, "InvalidRequest")] * 2


def test_cancel_aborts_the_model_call(client, engine):
    before = engine.aborted
    id = client.run(ECHO, 0, {"task": {"prompt": "hang"}}, inline=True)
    client.until(lambda: engine.calls)
    client.cancel(id)
    client.until(lambda: engine.aborted == before + 1)


def test_a_lost_request_and_a_lost_result_come_again(client, engine):
    client.send = lambda *messages, payloads=(): None
    id = client.run(ECHO, 1)
    del client.send
    lost, receive = [], client._receive
    client._receive = lambda *frames: lost.append(frames) if frames[2:] and not lost else receive(*frames)
    assert_exact(client.answer(id)["rollouts"], engine.calls)
    assert len(lost) == len(engine.calls) == 1


def test_a_large_result_comes_again_whole_after_a_reconnect(client, engine):
    id = client.run(ECHO, 0, {"task": {"prompt": "large " * 5000}}, inline=True)
    lost = []
    client._receive = lambda *frames: lost.extend(frames[2:])
    client.until(lambda: lost)
    del client._receive
    address = client.socket.last_endpoint
    client.socket.disconnect(address)
    client.socket.connect(address)
    rollouts = client.answer(id)["rollouts"]
    assert len(lost[0]) > 100_000  # the broker holds one of this size without copying it
    assert rollouts == msgpack.unpackb(lost[0])
    assert_exact(rollouts, engine.calls)
    assert len(engine.calls) == 1


def test_a_restart_loses_no_request_and_no_policy_version(engine):
    address = free_address()
    with WireClient(address) as client:
        with serve(engine, "--bind", address):
            client.set_policy(version=7)
            [before] = client.answer(client.run(ECHO, 99))["rollouts"]
            engine.gate.clear()
            ids = [client.run(ECHO, example) for example in range(10)]
            client.until(lambda: len(engine.calls) == 11 and "pong" in client.latest)
            epoch = client.latest["pong"]["epoch"]
        engine.calls.clear()
        engine.gate.set()
        with serve(engine, "--bind", address):
            rollouts = [rollout for id in ids for rollout in client.answer(id)["rollouts"]]
        assert client.latest["pong"]["epoch"] != epoch
    assert [rollout["example_id"] for rollout in rollouts] == [*range(10)]
    assert_exact(rollouts, engine.calls)
    for rollout in [before, *rollouts]:
        [branch] = rollout["branches"]
        assert branch["version_spans"] == [[7, branch["loss_mask"].index(1), len(branch["loss_mask"])]]


def test_a_pause_holds_model_calls(client, engine):
    client.set_policy(paused=True, drain=True)
    id = client.run(ECHO, 0)
    for _ in range(2):
        client.latest.pop("pong", None)
        client.until(lambda: "pong" in client.latest)
    assert not engine.calls
    client.set_policy(version=3)
    assert client.answer(id)["rollouts"][0]["policy_version"] == 3


def test_keys(engine, tmp_path):
    with Command("keys", tmp_path) as command:
        assert command.wait() == 0
    with (
        serve(engine, "--keys", tmp_path) as server,
        WireClient(server.address) as stranger,
        WireClient(server.address, key=tmp_path / "client.key") as client,
    ):
        with contextlib.suppress(zmq.Again):  # a socket that was turned away takes nothing more
            stranger.socket.sndtimeo = 0
            stranger.run(ECHO, 1)
        assert_exact(client.answer(client.run(ECHO, 2))["rollouts"], engine.calls)
        assert not stranger.socket.poll(500)
        assert len(engine.calls) == 1
