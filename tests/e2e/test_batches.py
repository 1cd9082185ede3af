import asyncio
import itertools
import json
import os
from collections import Counter
from pathlib import Path

import msgspec
import numpy
import pytest

from envserver import AsyncClient, Client, EnvServerError, RequestError, to_arrays
from envserver.protocol.mix import Mix, Position
from tests.e2e.echo import TASKSETS
from tests.support.engine import Fail, StandIn
from tests.support.server import Serve, free_address, wait_for

asked, held, broken = [], set(), set()


async def answer(body):
    """Under "mixed", example 0 never ends, 1 fails, 2 is always right, 3 fails once, and the rest go by seed."""
    text, seed = body["messages"][0]["content"], body.get("seed", 0)
    asked.append(text)
    while text in held:
        await asyncio.sleep(0.02)
    if text.split()[0] in broken or text in broken:
        return Fail(400)
    if text == "mixed 0":
        await asyncio.sleep(600)
    if text == "mixed 1" or (text, seed) == ("mixed 3", 2):
        return Fail(400)
    return text if text == "mixed 2" or seed % 2 else "no" * seed


@pytest.fixture(scope="module")
def server():
    flags = [
        part
        for name, size in (("big", 40), ("small", 10), ("mixed", 6))
        for option, value in (("", f"{TASKSETS}:Echo"), (".size", size), (".prefix", name))
        for part in (f"--tasksets.{name}{option}", value)
    ]
    with StandIn(answer) as engine, Serve(*flags, "--inference-url", engine.url) as server:
        yield server


@pytest.fixture
def client(server):
    for collection in (asked, held, broken):
        collection.clear()
    with Client(server.address) as client:
        yield client
        wait_for(lambda: not client.status().clients)


def examples(batches, count):
    return [(group[0].task, group[0].example_id) for batch in itertools.islice(batches, count) for group in batch]


def test_the_mix_follows_its_weights_and_each_pass_has_every_example_once(client):
    seen = examples(client.batches({"big": 2, "small": 1, "mixed": 0}, size=6, n=1, in_flight=1), 10)
    assert Counter(seen) == {("big", id_): 1 for id_ in range(40)} | {("small", id_): 2 for id_ in range(10)}
    small = [id_ for name, id_ in seen if name == "small"]
    assert small[:10] != small[10:] != sorted(small[10:])


def test_a_saved_position_neither_skips_nor_repeats(client):
    settings = {"weights": {"big": 1}, "size": 4, "n": 2, "seed": 5}
    first = client.batches(in_flight=8, **settings)
    before = examples(first, 3)
    position = json.loads(json.dumps(first.position()))
    first.close()
    assert position["pending"]
    assert list(first) == []
    after = examples(client.batches(in_flight=1, position=position, **settings), 7)
    assert sorted(before + after) == [("big", id_) for id_ in range(40)]


def test_stragglers_and_failures_and_uniform_groups_do_not_hold_a_batch_up(client):
    batches = client.batches({"mixed": 1}, size=3, n=3, in_flight=6, drop_uniform=True, sampling={"seed": 0})
    groups = [group for batch in itertools.islice(batches, 2) for group in batch]
    assert {(group[0].example_id, len(group)) for group in groups} == {(3, 2), (4, 3), (5, 3)}
    assert batches.dropped.keys() == {"uniform", "InferenceError"}
    assert ["mixed", 0] in batches.position()["pending"]
    del batches  # which cancels the stragglers, as the fixture checks


def test_a_stream_keeps_its_client_and_can_be_closed_from_another_thread(server, client, meanwhile):
    assert len(next(Client(server.address).batches({"big": 1}, size=2, n=1))) == 2
    batches = client.batches({"mixed": 1}, size=100, n=1, in_flight=1)
    reader = meanwhile(batches)
    wait_for(lambda: batches.position()["pending"][-1:] == [["mixed", 0]])
    batches.close()
    assert reader.result() == []


def test_a_stream_that_can_keep_nothing_says_why(client):
    with pytest.raises(EnvServerError, match=r"in a row were dropped.*every reward was 0"):
        next(client.batches({"big": 1}, size=1, n=2, in_flight=50, drop_uniform=True))


def ids(batches, count):
    return [id_ for _, id_ in examples(batches, count)]


def resumed(client, batches, *weights):
    position = json.loads(json.dumps(batches.position()))
    batches.close()
    return client.batches(*weights, size=1, n=2, in_flight=1, position=position, sampling={"seed": 0})


def test_an_outage_of_one_taskset_skips_nothing_and_gives_nothing_up(client):
    broken.add("small")
    batches = client.batches({"big": 1, "small": 1}, size=1, n=1, in_flight=1)
    assert {name for name, _ in examples(batches, 40)} == {"big"}
    assert batches.dropped["InferenceError"] >= 39
    assert not batches.given_up
    assert {id_ for name, id_ in batches.position()["pending"] if name == "small"} == set(range(10))
    assert len(batches.position()["pending"]) <= 11
    broken.clear()
    assert set(ids(resumed(client, batches, {"small": 1}), 11)) == set(range(10))


def test_an_example_that_always_fails_is_given_up_until_it_works(client, caplog):
    batches = client.batches({"big": 1}, size=1, n=1, in_flight=1)
    batches.update(examples={"big": range(20)})
    first = batches.position()["cursors"]["big"]["rest_of_pass"][-1]
    broken.add(f"big {first}")
    assert sorted(ids(batches, 19)) == sorted(set(range(20)) - {first})
    assert asked[:22].count(f"big {first}") == 3
    assert batches.given_up[("big", first)].startswith("InferenceError")
    assert caplog.text.count(f"gave up example {first} of big") == 1
    batches = resumed(client, batches, {"big": 1})
    assert list(batches.given_up) == [("big", first)]
    broken.clear()
    assert first in ids(batches, 41)
    assert not batches.given_up


def test_a_curriculum_restarts_nothing_and_is_saved(client):
    batches = client.batches({"big": 1}, size=1, n=1, in_flight=4)
    next(batches)
    running = {tuple(pick) for pick in batches.position()["pending"]}
    batches.update({"small": 1}, examples={"small": numpy.arange(5), "big": [0]}, exclude={"small": [2]})
    seen = []
    while not running <= set(seen) or len(seen) < 12:
        seen += examples(batches, 1)
    assert set(seen) - running <= {("small", id_) for id_ in (0, 1, 3, 4)}
    assert [asked.count(f"big {id_}") for _, id_ in running] == [1] * len(running)

    batches = resumed(client, batches, {"big": 1})
    assert set(examples(batches, 12)) == {("small", id_) for id_ in (0, 1, 3, 4)}
    batches = resumed(client, batches, {"big": 3, "small": 1})
    assert ("big", 0) in examples(batches, 4)
    batches.update({"small": 1}, examples={"small": None}, exclude={"small": range(1, 9)})
    assert set(ids(batches, 8)[2:]) == {0, 9}


def test_the_servers_bad_rows_are_never_drawn(client):
    info = client.info()
    info.tasksets["small"] = msgspec.structs.replace(info.tasksets["small"], left_out=(1, 2))
    mix = Mix({"small": 1}, info, 1, Position(1, 0, {}, [("small", 1)]))
    assert sorted(id_ for _, id_ in itertools.islice(mix, 8)) == [0, *range(3, 10)]
    assert ("small", 1) not in mix.position().pending
    with pytest.raises(RequestError, match="no example"):
        mix.update(info, None, {"small": {1, 2}}, {})


def test_a_changed_subset_goes_on_with_its_pass(client):
    batches = client.batches({"big": 1}, size=1, n=1, in_flight=1)
    batches.update(examples={"big": range(8)})
    before = ids(batches, 3)
    batches.update(examples={"big": range(12)})
    assert sorted(before + ids(batches, 9)) == list(range(12))


def test_a_filter_is_saved_if_it_is_data_and_asked_for_again_if_not(client):
    batches = client.batches({"mixed": 1}, size=1, n=2, in_flight=1, sampling={"seed": 0})
    batches.update(exclude={"mixed": [0, 1]}, filter={"echoed": (0.6, None), "another's": (5, 6)})
    batches = resumed(client, batches, {"mixed": 1})
    assert ids(batches, 2) == [2, 2]
    assert batches.dropped.keys() == {"filtered"}
    batches.update(filter=lambda group: group[0].example_id == 4)
    assert ids(batches, 2) == [4, 4]
    batches = resumed(client, batches, {"mixed": 1})
    with pytest.raises(RequestError, match="a function filtered"):
        next(batches)
    batches.update(filter={})
    assert set(ids(batches, 8)) == {2, 3, 4, 5}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"examples": {"small": [10]}}, "unknown example 10"),
        ({"examples": {"small": [1]}, "exclude": {"small": [1]}}, "no example"),
        ({"exclude": {"small": range(10)}, "filter": {"reward": (0, 1)}}, "no example"),
        ({"examples": [1, 2]}, "maps tasksets"),
        ({"exclude": {"tiny": [1]}}, "unknown taskset"),
        ({"examples": {"small": [1]}, "filter": {"reward": (1, 0)}}, "no reward lies"),
        ({"filter": (0, 1)}, "a function, or bounds"),
        ({"weights": {"small": 0}}, "above 0"),
    ],
)
def test_a_refused_update_changes_nothing(client, change, said):
    batches = client.batches({"small": 1}, size=1, n=1)
    before = batches.position()
    with pytest.raises(RequestError, match=said):
        batches.update(**change)
    assert batches.position() == before


def test_a_window_bounds_how_far_a_slow_group_is_overtaken(client, meanwhile):
    order = ids(client.batches({"big": 1}, size=1, n=1, in_flight=1), 8)
    held.add(f"big {order[0]}")
    batches = client.batches({"big": 1}, size=1, n=1, in_flight=5, window=2)
    assert set(ids(batches, 2)) == set(order[1:3])
    reader = meanwhile(itertools.islice(batches, 1))
    wait_for(lambda: len(batches.position()["pending"]) == 5 and client.status().running == 1)
    assert not reader.done()
    held.clear()
    assert reader.result()[0][0][0].example_id == order[0]
    assert ids(client.batches({"big": 1}, size=4, n=2, window=0), 2) == order


def test_a_stream_is_told_when_its_reward_is_edited(tmp_path, caplog):
    source = tmp_path / "edited.py"
    flags = ("--taskset", f"{source}:Echo", "--bind", address := free_address())
    source.write_text(original := Path(TASKSETS).read_text())
    with StandIn(lambda body: "no") as engine, Client(address) as client:
        with Serve(*flags, "--inference-url", engine.url):
            batches = client.batches(size=1, n=2, in_flight=1)
            before = next(batches)[0][0].code
        source.write_text(original.replace("(rollout.reply == task.prompt)", "2"))
        with Serve(*flags, "--inference-url", engine.url):
            position = batches.position()
            seen = [{(output.reward, output.code) for output in next(batches)[0]} for _ in range(3)]
            after = client.info().tasksets["edited"].code
            assert seen[0] in ({(0, before)}, seen[-1]) and seen[-1] == {(2, after)}
            assert batches.code_changes == [("edited", before, after)]
            assert caplog.text.count(f"from {before} to {after}") == 1
            next(later := client.batches(size=1, n=2, position=position))
            assert later.code_changes == batches.code_changes


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_iterator_raises_in_a_forked_child_and_goes_on_in_the_parent(client):
    calls = [call(range(3), 2, taskset="big") for call in (client.rollouts, client.groups)]
    iterators = [*calls, client.batches({"big": 1}, size=1, n=1)]
    for iterator in iterators:
        next(iterator)
    if not (child := os.fork()):
        refused = 0
        try:
            for iterator in iterators:
                with pytest.raises(EnvServerError, match="does not survive a fork"):
                    next(iterator)
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert ([len(list(iterator)) for iterator in calls], len(next(iterators[2]))) == ([5, 2], 1)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"weights": {"bug": 1}}, "unknown taskset 'bug'"),
        ({"weights": {"big": -1, "small": 2}}, "negative"),
        ({"weights": "big"}, "shares"),
        ({"window": -1}, "0 or more"),
        ({"n": 1, "drop_uniform": True}, "at least 2"),
        ({"position": {"seed": 1}}, "not a saved position"),
        ({"position": {"format_version": 1, "seed": 0, "cursors": {"big": {"size": 3}}, "pending": []}}, "had 3"),
    ],
)
def test_refusals(client, arguments, said):
    with pytest.raises(RequestError, match=said):
        client.batches(**{"size": 1, "n": 2} | arguments)


async def test_async_batches_and_arrays(server):
    async with AsyncClient(server.address) as client:
        batches = client.batches({"small": 1}, size=3, n=4, sampling={"seed": 0})
        await batches.update({"big": 1})
        batch = await anext(batches)
    assert {group[0].task for group in batch} == {"big"}
    rollouts = [output for group in batch for output in group]
    padded, packed = to_arrays(rollouts, pad_id=-7), to_arrays(rollouts, pack_to=100, pad_id=-7)
    assert (len(padded.token_ids), packed.token_ids.shape) == (12, (4, 100))
    for arrays in (padded, packed):
        assert set(arrays.token_ids[arrays.rollout < 0]) == {-7}
        assert not arrays.loss_mask[arrays.rollout < 0].any()
        for index, output in enumerate(rollouts):
            [branch], own = output.branches, arrays.rollout == index
            for name in ("token_ids", "loss_mask", "logprobs", "policy_versions"):
                assert numpy.array_equal(getattr(arrays, name)[own], getattr(branch, name))
            assert arrays.position_ids[own].tolist() == list(range(len(branch)))
    with pytest.raises(ValueError, match="does not fit"):
        to_arrays(rollouts, pack_to=5)
    assert to_arrays([]).token_ids.shape == (0, 0)
