"""One healthy server with two workers and two tasksets, as trainers use it."""

import asyncio
import itertools
import urllib.request

import numpy
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from envserver import AsyncClient, Client, EnvServerError, RequestError
from envserver.protocol import framing
from envserver.protocol import messages as wire
from tests.e2e.echo import TASKSETS, EchoEngine, assert_each_once
from tests.support.server import Serve, wait_for


@pytest.fixture(scope="module")
def engine():
    with EchoEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with Serve(
        *("--tasksets.echo", f"{TASKSETS}:Echo", "--tasksets.ranked", f"{TASKSETS}:Ranked"),
        *("--tasksets.ranked.size", "7", "--inference-url", engine.url, "--workers", "2"),
        *("--broker.max-in-flight", "200", "--metrics-bind", "127.0.0.1:0"),
    ) as server:
        yield server


@pytest.fixture
def client(server, engine):
    engine.calls.clear()
    with Client(server.address) as client:
        yield client
        wait_for(lambda: not client.status().clients)


def test_info(client):
    info = client.info()
    assert {name: taskset.size for name, taskset in info.tasksets.items()} == {"echo": 1000, "ranked": 7}
    assert (info.version, info.endpoint.model, info.endpoint.token_ids) == (1, "stand-in", True)


def test_every_result_says_which_code_scored_it(client):
    info = client.info()
    assert "code" in info.features
    for name, taskset in info.tasksets.items():
        assert {output.code for output in client.rollouts([0], n=2, taskset=name)} == {taskset.code} != {""}


def test_every_token_and_logprob_is_the_engines(client, engine):
    outputs = list(client.rollouts(numpy.arange(100), n=4, taskset="echo"))
    assert_each_once(outputs, range(100), n=4)
    sent = [
        (call.prompt_ids + call.token_ids, [0] * len(call.prompt_ids) + [1] * len(call.token_ids), call.logprobs)
        for call in engine.calls
    ]
    received = [
        (branch.token_ids.tolist(), branch.loss_mask.tolist(), branch.logprobs.tolist()[output.trajectory[0].start :])
        for output in outputs
        for branch in output.branches
    ]
    assert sorted(received) == sorted(sent)
    assert all(
        output.completion[0]["content"] == f"say {output.answer}" == f"say {output.example_id}" for output in outputs
    )
    assert len({output.info["pid"] for output in outputs}) == 2


def test_model_and_sampling_reach_the_engine_and_each_member_has_its_own_seed(client, engine):
    sampling = {"temperature": numpy.float32(0.5), "max_tokens": 3, "seed": 10, "extra_body": {"cache_salt": "7"}}
    [group] = client.groups([0], n=3, taskset="echo", model="lora", sampling=sampling)
    assert sorted(call.body["seed"] for call in engine.calls) == [10, 11, 12]
    wanted = {"model": "lora", "temperature": 0.5, "top_p": 1.0, "top_k": -1, "max_tokens": 3, "cache_salt": "7"}
    assert all(call.body.items() >= wanted.items() for call in engine.calls)
    assert {(output.is_truncated, output.stop_condition, output.reward) for output in group} == {
        (True, "max_tokens", 0)
    }


@pytest.mark.parametrize(("taskset", "reward"), [("echo", 1), ("ranked", 31)])
def test_groups_come_whole_even_for_a_repeated_example(client, taskset, reward):
    groups = list(client.groups([1, 1, 2], n=3, taskset=taskset, max_in_flight=1))
    assert [[output.example_id for output in group] for group in groups] == [[1] * 3, [1] * 3, [2] * 3]
    assert len({output.group_id for group in groups for output in group}) == 3
    assert {output.reward for group in groups for output in group} == {reward}


def test_inline_tasks_and_state_columns(client):
    tasks = [{"prompt": "x" * 140_000}, {"prompt": 5}, {"promt": "typo"}]
    outputs = client.rollouts(tasks, taskset="echo", state_columns=["odd"], sampling={"max_tokens": 2})
    good, wrong, misspelt = sorted(outputs, key=lambda output: output.example_id)
    assert good.state == {"odd": {"when": "/tmp", "set": [1, 2], "huge": str(10**30)}}
    assert (wrong.reward, wrong.error.type, wrong.error.stage) == (None, "InvalidTask", "request")
    assert "promt" in misspelt.error.message


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        ({"taskset": None}, "unknown_taskset", "echo, ranked"),
        ({"taskset": "eco"}, "unknown_taskset", "'eco'"),
        ({"examples": [0, 1000]}, "unknown_example", "1000"),
        ({"examples": ["3"]}, "invalid", "'3'"),
        ({"examples": 3}, "invalid", "iterable"),
        ({"timeout": "3"}, "invalid", "timeout"),
        ({"n": 0}, "bad_n", "n is 0"),
        ({"n": 201}, "bad_n", "200"),
        ({"taskset": "ranked"}, "bad_n", "group rewards"),
        ({"sampling": {"temprature": 1}}, "invalid", "'temperature'"),
        ({"sampling": {"temperature": float("nan")}}, "invalid", "temperature"),
        ({"state_columns": "odd"}, "invalid", "state_columns"),
        ({"examples": [{"prompt": "x" * 2**24}]}, "too_large", "limit"),
        ({"examples": [{"prompt": object()}]}, "invalid", "object"),
    ],
    ids=range(14),
)
def test_a_bad_request_is_refused_before_anything_runs(client, engine, arguments, code, named):
    with pytest.raises(RequestError, match=named) as raised:
        next(client.rollouts(**{"examples": [0], "taskset": "echo"} | arguments))
    assert raised.value.code == code
    assert not engine.calls


def test_a_bad_example_late_in_a_stream_loses_none_before_it(client):
    outputs = []
    with pytest.raises(RequestError, match="unknown example -1"):
        for output in client.rollouts([*range(20), -1, 21], taskset="echo", max_in_flight=8):
            outputs.append(output)
    assert_each_once(outputs, range(20))


def test_malformed_frames_get_typed_errors_and_the_server_carries_on(server, client):
    unpack = framing.Unpacker(wire.ToClient)
    run = framing.encode([wire.Run(5, "echo", 0, "g")])
    with zmq.Context() as context, context.socket(zmq.DEALER) as raw:
        raw.rcvtimeo, raw.linger = 60_000, 0
        raw.connect(server.address)
        for frames, code in (
            ([b"\xff"], "malformed"),
            ([b"envserver/9", run, b""], "version"),
            ([framing.MAGIC, run, bytes(wire.MAX_REQUEST_BYTES + 1)], "too_large"),
        ):
            raw.send_multipart(frames)
            assert unpack(raw.recv_multipart())[0][0].code == code
        raw.send_multipart([framing.MAGIC, run, b"\xc1"])
        assert b"InvalidRequest" in unpack(raw.recv_multipart())[0][1]
        raw.send_multipart([framing.MAGIC, framing.encode([wire.Ack([5])])])
        assert_each_once(list(client.rollouts([0], taskset="echo")), [0])
    assert client.status().workers_lost == 0


def test_an_endless_request_is_read_only_as_results_are_taken(client):
    numbers = itertools.count()
    outputs = client.rollouts((number % 1000 for number in numbers), taskset="echo", max_in_flight=16)
    assert len(list(itertools.islice(outputs, 50))) == 50
    assert next(numbers) <= 66
    outputs.close()


def test_more_than_the_server_admits_all_comes_back(client, meanwhile):
    readers = [meanwhile(client.rollouts(range(250), taskset="echo")) for _ in range(3)]
    for reader in readers:
        assert_each_once(reader.result(), range(250))


def test_leaving_the_iterator_aborts_the_model_call_and_frees_the_runtime(server, client, engine):
    def sleepers():
        return [process for process in server.descendants() if process.is_running() and process.name() == "sleep"]

    aborted = engine.aborted
    for _ in client.rollouts([{"prompt": "hang", "act": "sandbox"}, 0], taskset="echo"):
        wait_for(lambda: len(engine.calls) == 2 and sleepers())
        break
    wait_for(lambda: engine.aborted == aborted + 1)
    wait_for(lambda: not sleepers())


@pytest.mark.parametrize(("taskset", "n"), [("echo", 1), ("ranked", 2)])
def test_code_that_cancels_itself_or_replaces_info_still_gets_a_result(client, taskset, n):
    tasks = [{"prompt": "x", "act": act} for act in ("cancel itself", "odd info")]
    cancelled, odd = sorted(client.groups(tasks, n, taskset=taskset), key=lambda group: group[0].example_id)
    assert [(output.reward, output.error.type) for output in cancelled] == [(None, "TasksetError")] * n
    assert [(output.error, output.info) for output in odd] == [(None, {"info": [1]})] * n


def test_a_port_that_is_no_envserver_is_named(engine):
    client = Client(f"127.0.0.1:{engine.port}", reconnect_timeout=None)
    with client, pytest.raises(EnvServerError, match=rf"{engine.port}.* (no|not an) envserver"):
        client.info()


def test_a_deadline_ends_a_rollout_without_a_reward(client):
    [output] = client.rollouts([{"prompt": "hang"}], taskset="echo", timeout=0.3)
    assert (output.reward, output.error.type, output.is_completed) == (None, "DeadlineExceeded", False)


def test_closing_the_client_wakes_a_waiting_thread(server, engine, meanwhile):
    engine.calls.clear()
    with Client(server.address) as client:
        reader = meanwhile(client.rollouts([{"prompt": "hang"}], taskset="echo"))
        wait_for(lambda: engine.calls)
    with pytest.raises(EnvServerError, match="closed"):
        reader.result()


async def test_the_async_client_does_the_same(server, client):
    async with AsyncClient(server.address) as other:
        assert await other.info() == client.info()
        assert_each_once([out async for out in other.rollouts(range(50), 2, taskset="echo")], range(50), n=2)
        assert [len(group) async for group in other.groups([0, 1], 2, taskset="ranked")] == [2, 2]
        waiting = asyncio.ensure_future(anext(other.rollouts([{"prompt": "hang"}], taskset="echo")))
        while not (await other.status()).running:
            await asyncio.sleep(0.02)
        waiting.cancel()
        while (await other.status()).running:
            await asyncio.sleep(0.02)


def test_metrics_and_probes(server, client):
    def scrape():
        text = urllib.request.urlopen(f"{server.metrics}/metrics").read().decode()
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}

    before = scrape()
    list(client.rollouts([0, 1, {"prompt": "refuse"}], taskset="echo"))
    after = scrape()
    for key, change in {
        ("envserver_rollouts_total", "echo"): 3,
        ("envserver_reward_sum", "echo"): 2,
        ("envserver_errors_total", "InferenceError", "echo"): 1,
    }.items():
        assert after[key] - before.get(key, 0) == change
    assert after["envserver_workers",] == 2
    assert [urllib.request.urlopen(f"{server.metrics}/{probe}").status for probe in ("healthz", "readyz")] == [200, 200]
