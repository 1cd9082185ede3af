"""`serve --record`, and a trainer's own `save_rollouts`."""

import asyncio
import json
import math
import resource
import signal
import urllib.request
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from envserver import Client, ConfigError, RolloutOutput, load_rollouts, save_rollouts
from envserver._cli.commands.status import render
from envserver._evaluation.saved_run import METADATA, RESULTS, read_metadata
from envserver._recording import feed
from envserver._recording.parcels import Order
from envserver.protocol import messages as wire
from envserver.protocol.output import Branch, RolloutError, RoutedExperts, Rows, add_rows, extend_branch
from tests.e2e.echo import TASKSETS
from tests.support.engine import Fail, StandIn
from tests.support.server import Command, Serve, wait_for


def by_id(outputs):
    return sorted(outputs, key=lambda output: output.rollout_id)


def rows(folder):
    return [json.loads(line) for line in (folder / RESULTS).read_bytes().split(b"\n")[:-1]]


def recorder_of(pid=None):
    children = psutil.Process(pid).children()
    return next((one for one in children if one.status() != "zombie" and "envserver._recording" in one.cmdline()), None)


def output(number, **fields):
    return RolloutOutput(rollout_id=f"g{number}-0", group_id=f"g{number}", example_id=number, task="t", **fields)


@pytest.fixture(scope="module")
def engine():
    def reply(body):
        text = body["messages"][0]["content"]
        return Fail(400) if text.endswith("7") and body.get("seed") == 1 else text

    with StandIn(reply) as running:
        yield running


def test_a_recording_is_what_the_trainer_got_through_lost_workers_and_a_restart(engine, tmp_path):
    flags = ("--tasksets.echo", f"{TASKSETS}:Echo", "--tasksets.ranked", f"{TASKSETS}:Ranked", "--record", tmp_path)
    flags += ("--inference-url", engine.url, "--broker.poison-limit", "2", "--tasksets.echo.prefix", "token=hush")
    with Serve(*flags) as server, Client(server.address) as client:
        client.set_policy_version(3)
        got = list(client.rollouts(range(9), 3, taskset="echo", sampling={"seed": 0}, state_columns=["odd"]))
        got += client.rollouts(range(2), 2, taskset="ranked")
        got += client.rollouts([{"prompt": "die", "act": "on the loop: exit"}], taskset="echo")
        assert Counter(one.error and one.error.type for one in got) == {None: 30, "InferenceError": 1, "WorkerLost": 1}
        with Command("serve", *flags, "--bind", "127.0.0.1:0") as second:
            assert (second.wait(), "another server is recording" in second.log) == (1, True)
        for process in (*server.descendants(), server.process):
            process.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    assert by_id(load_rollouts(tmp_path)) == by_id(got)
    assert rows(tmp_path)[0]["request"] == {"sampling": {"seed": 0}}
    metadata = read_metadata(tmp_path)
    assert (metadata.taskset, bool(metadata.finished), metadata.recording.dropped) == ("echo, ranked", True, {})
    assert "hush" not in (tmp_path / METADATA).read_text()

    with (tmp_path / RESULTS).open("ab") as results:
        results.write(b'{"rollout_id": "cut')
    with Serve(*flags) as server, Client(server.address) as client:
        parent = next(one for one in load_rollouts(tmp_path) if one.task == "echo" and one.reward)
        got += client.rollouts([parent.prefix()])
        assert (got[-1].reward, got[-1].trajectory[0].replayed) == (parent.reward, True)
        wait_for(lambda: client.status().recording.saved == 1)
    assert by_id(load_rollouts(tmp_path)) == by_id(got)
    last = json.loads((tmp_path / RESULTS).read_bytes().splitlines()[-1])
    assert last["request"]["prefix"] == {"rollout_id": parent.rollout_id, "turns": 1}


def test_a_share_is_whole_groups_and_every_failure_and_a_bad_disk_costs_no_rollout(engine, tmp_path):
    flags = ("--record", tmp_path, "--record-share", "0.3", "--metrics-bind", "127.0.0.1:0")
    with Serve(f"{TASKSETS}:Echo", "--inference-url", engine.url, *flags) as server, Client(server.address) as client:
        (recorder := recorder_of(server.process.pid)).suspend()
        got = list(client.rollouts(range(120), 2, sampling={"seed": 0}))
        assert (len(got), client.status().recording.saved) == (240, 0)
        recorder.resume()
        wait_for(lambda: sum(bool(row["error"]) for row in rows(tmp_path)) == 12)
        (last,) = client.rollouts([7], sampling={"seed": 1})
        wait_for(lambda: rows(tmp_path)[-1]["rollout_id"] == last.rollout_id)
        saved = rows(tmp_path)[:-1]
        sizes = Counter(row["group_id"] for row in saved if not row.get("outside_share"))
        assert (set(sizes.values()), 10 < len(sizes) < 65) == ({2}, True)
        assert {bool(row["error"]) for row in saved if row.get("outside_share")} == {True}

        size = (tmp_path / RESULTS).stat().st_size
        recorder.rlimit(resource.RLIMIT_FSIZE, (size + 100, resource.RLIM_INFINITY))
        assert len(list(client.rollouts([7] * 5, sampling={"seed": 1}))) == 5
        wait_for(lambda: client.status().recording.dropped == {"write_failed": 5})
        assert (tmp_path / RESULTS).stat().st_size == size
        assert "dropped 5 (write_failed); cannot write to" in render(client.status())
        with urllib.request.urlopen(f"{server.metrics}/metrics") as reply:
            assert b'envserver_record_dropped_total{cause="write_failed"} 5.0' in reply.read()
        recorder.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        list(client.rollouts([7], sampling={"seed": 1}))
        wait_for(lambda: client.status().recording.problem is None)
        assert len(rows(tmp_path)) == len(saved) + 2


def offer(recorder, number, failed=False):
    errors = [RolloutError("SandboxError", "no", "setup")] * failed
    result = msgspec.msgpack.encode([output(number, info={"padding": "x" * 1000}, errors=errors)])
    recorder.add(wire.Run(0, "t", number, f"g{number}"), b"\x80", result, failed)


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


async def test_what_a_stuck_or_killed_recorder_misses_is_bounded_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "BACKLOG_BYTES", 50_000)
    monkeypatch.setattr(feed, "_RESTART_SECONDS", 0.05)
    async with feed.RecorderFeed(Order(str(tmp_path), 1, 2**30, {})) as recorder:
        status = recorder.status
        (process := recorder_of()).suspend()
        for number in range(100):
            offer(recorder, number)
        offer(recorder, 100, failed=True)
        kept = 101 - status.dropped["slow_disk"]
        assert 25 < kept < 35
        process.resume()
        await until(lambda: status.saved == kept)
        assert rows(tmp_path)[-1]["example_id"] == 100

        process.suspend()
        monkeypatch.setattr(feed, "_PARCEL_BYTES", 0)
        offer(recorder, 101)
        process.kill()
        await until(lambda: status.dropped.get("recorder_stopped") == 1)
        offer(recorder, 102)
        await until(lambda: status.saved == kept + 1)
    assert read_metadata(tmp_path).recording.dropped == {"slow_disk": 101 - kept, "recorder_stopped": 1}


async def test_the_limit_keeps_room_for_failures_and_for_groups_already_begun(tmp_path):
    async with feed.RecorderFeed(Order(str(tmp_path), 1, 100_000, {})) as recorder:
        for number in (*range(100), 0):
            offer(recorder, number)
        for number in range(100, 120):
            offer(recorder, number, failed=True)
    saved = [row["example_id"] for row in rows(tmp_path)]
    assert 98_000 < (tmp_path / RESULTS).stat().st_size <= 100_000
    assert (saved.count(0), 99 in saved, 100 in saved, 119 in saved) == (2, False, True, False)
    assert recorder.status.dropped == {"size_limit": 121 - len(saved)}


async def test_a_folder_that_holds_something_else_is_refused_and_left_alone(tmp_path):
    save_rollouts([], tmp_path / "saved")
    (tmp_path / "file").write_text("mine")
    for name, said in {"saved": "a run of save_rollouts", "": "other files", "file/run": "Not a directory"}.items():
        with pytest.raises(ConfigError, match=said):
            async with feed.RecorderFeed(Order(str(tmp_path / name), 1, 1, {})):
                pass
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "file"}


def test_a_branchs_further_arrays_come_back_bit_for_bit(tmp_path):
    branch = Branch(routed_experts=RoutedExperts(bytearray(b"\xff\0"), "|u1", [2, 1, 1]))
    extend_branch(branch, array("i", [5]).tobytes(), array("i", [6, 7]).tobytes(), array("f", [-0.1, -1e-30]).tobytes())
    add_rows(branch, Rows("top_logprobs", 0, array("f", [-0.1, -math.inf]).tobytes(), "<f4", [1, 2]), 1)
    save_rollouts(saved := output(0, reward=1.0, branches=[branch]), tmp_path)
    (loaded,) = load_rollouts(tmp_path)
    assert (loaded, loaded.branches[0].arrays["top_logprobs"][1, 1]) == (saved, -math.inf)


def test_trainers_save_batches_side_by_side_and_load_them(tmp_path, caplog):
    batches = [[[output(2 * step), output(2 * step + 1, reward=0.5)]] for step in range(40)]
    with ThreadPoolExecutor(8) as ranks:
        list(ranks.map(lambda batch: save_rollouts(batch, str(tmp_path / "new/run")), batches))
    with pytest.raises(TypeError, match="takes RolloutOutputs"):
        save_rollouts([output(99), "text"], tmp_path / "new/run")
    with (tmp_path / "new/run" / RESULTS).open("ab") as results:
        results.write(b'[]\n\n{"branches": [7]}\n')
    loaded = load_rollouts(tmp_path / "new/run" / RESULTS)
    assert by_id(loaded) == by_id(one for batch in batches for one in batch[0])
    assert caplog.text.count("is damaged") == 2
    with pytest.raises(ConfigError, match="holds no run"):
        load_rollouts(tmp_path)
