"""Processes that die, freeze and misbehave."""

import itertools
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil
import pytest

from envserver import Client, ServerUnavailable
from tests.e2e.echo import TASKSETS, EchoEngine, assert_each_once, serve
from tests.support.server import Command, Serve, alive, free_address, wait_for


def held_rollouts(client, engine, meanwhile, count=20):
    """Starts rollouts, and returns once all of them are waiting at the engine."""
    engine.gate.clear()
    engine.calls.clear()
    reader = meanwhile(client.rollouts(range(count)))
    wait_for(lambda: len(engine.calls) == count)
    return reader


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_lost_workers_rollouts_run_again_and_it_is_replaced(engine, meanwhile, fault):
    with serve(engine, "--workers", "2", "--worker.dead-after", "4") as server, Client(server.address) as client:
        reader = held_rollouts(client, engine, meanwhile)
        victim = server.workers()[0]
        victim.send_signal(fault)
        engine.gate.set()
        outputs = reader.result()
        assert_each_once(outputs, range(20))
        assert sorted(output.attempt for output in outputs) == [1] * 10 + [2] * 10
        wait_for(lambda: len(client.status().workers) == 2)
        assert not alive(victim)
        assert_each_once(list(client.rollouts(range(10))), range(10))


def test_a_killed_broker_leaves_no_process_and_its_successor_gets_the_open_requests(engine, meanwhile):
    address = free_address()
    with Client(address) as client:
        with serve(engine, "--bind", address, taskset="Graded") as first:
            list(client.rollouts([0]))
            reader = held_rollouts(client, engine, meanwhile)
            descendants = first.descendants()
            assert len(descendants) >= 3  # a worker, its grader template and a grader
            first.workers()[0].suspend()
        assert not any(map(alive, descendants))
        engine.gate.set()
        with serve(engine, "--bind", address):
            assert_each_once(reader.result(), range(20))


def test_no_server_and_a_server_that_stays_away_are_clear_errors(engine, meanwhile):
    address = free_address()
    with Client(address, connect_timeout=0.3) as client, pytest.raises(ServerUnavailable, match=address):
        client.info()
    with serve(engine) as server, Client(server.address, reconnect_timeout=3) as client:
        reader = held_rollouts(client, engine, meanwhile, 1)
        time.sleep(5)
        assert not reader.done()  # slow is not the same as away
        server.kill()
        with pytest.raises(ServerUnavailable, match="in 3 s"):
            reader.result()


def test_bad_plain_rewards_cost_only_their_own_rollouts(engine):
    acts = ["spin", "sleep", "exit", "nan"]
    with serve(engine, taskset="Graded") as server, Client(server.address) as client:
        outputs = list(client.rollouts([*({"prompt": "x", "act": act} for act in acts), *range(10, 40)]))
        errors = {acts[output.example_id]: output.error.message for output in outputs if output.reward is None}
        assert errors == {
            "spin": "plain did not finish in 3 s",
            "sleep": "plain did not finish in 3 s",
            "exit": "plain ended its process",
            "nan": "plain gave nan, not a finite number",
        }
        assert_each_once([output for output in outputs if output.example_id >= 10], range(10, 40))
        assert {output.example_id for output in outputs[-2:]} == {0, 1}  # nobody waited behind the stuck ones
        assert client.status().workers_lost == 0


@pytest.mark.parametrize("act", ["exit", "spin"])
def test_a_rollout_that_kills_its_worker_ends_as_an_error_and_spares_its_neighbours(engine, act):
    flags = ("--worker.wedged-after", "2", "--broker.poison-limit", "1")
    with serve(engine, *flags) as server, Client(server.address) as client:
        outputs = list(client.rollouts([{"prompt": "x", "act": f"on the loop: {act}"}, *range(1, 8)]))
        [poison] = [output for output in outputs if output.example_id == 0]
        assert (poison.reward, poison.error.type) == (None, "WorkerLost")
        assert_each_once([output for output in outputs if output is not poison], range(1, 8))
        assert ("in misbehave" in server.log) == (act == "spin")  # the log shows where it was stuck


def test_a_worker_that_holds_the_gil_is_busy_and_not_dead(engine):
    with serve(engine, "--worker.dead-after", "3") as server, Client(server.address) as client:
        [output] = client.rollouts([{"prompt": "x", "act": "on the loop: hold the GIL"}])
        assert (output.reward, output.attempt) == (1, 1)


def test_a_worker_past_its_memory_limit_is_replaced_without_loss(engine, meanwhile):
    with serve(engine, "--worker.max-memory-mb", "300") as server, Client(server.address) as client:
        meanwhile(client.rollouts([{"prompt": "hang"}]))  # the old worker cannot leave, and the rest must not wait
        wait_for(lambda: engine.calls)
        [leaky] = client.rollouts([{"prompt": "x", "act": "leak"}])
        wait_for(lambda: next(client.rollouts([0])).info["pid"] != leaky.info["pid"])
        status = client.status()
        assert (status.workers_lost, status.requeued) == (0, 0)


def test_rollouts_that_fail_or_are_cancelled_leave_nothing_behind(engine):
    tasks = [{"prompt": prompt, "act": "be watched"} for prompt in ("x", "refuse", "hang") * 8]
    with serve(engine) as server, Client(server.address) as client:
        outputs = list(itertools.islice(client.rollouts(tasks), 16))
        assert max(output.info["watched"] for output in outputs) > 1
        wait_for(lambda: not next(client.rollouts([0])).info["watched"], timeout=20)
        wait_for(lambda: not client.status().clients)


def test_the_pool_grows_and_shrinks(engine, meanwhile):
    flags = ("--max-workers", "2", "--worker.concurrency", "5", "--broker.idle-worker-wait", "0")
    with serve(engine, *flags) as server, Client(server.address) as client:
        reader = held_rollouts(client, engine, meanwhile, 10)
        assert len(server.workers()) == 2
        engine.gate.set()
        assert_each_once(reader.result(), range(10))
        wait_for(lambda: len(server.workers()) == 1)
        assert client.status().workers_lost == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--taskset.fail", "raise"], "RuntimeError: the data is gone (tasksets.py:"),
        (["--taskset.fail", "exit"], "stopped while starting"),
        (["--taskset.prefix", "pid"], "differ from the pool's"),
        (["--taskset.sise", "1"], "did you mean 'size'?"),
        (["--harness", "defualt"], "did you mean 'default'?"),
        (["--bind", "tcp://0.0.0.0:0"], "--insecure"),
    ],
    ids=range(6),
)
def test_what_cannot_start_stops_serve_with_one_line(engine, flags, said):
    bind = [] if "--bind" in flags else ["--bind", "tcp://127.0.0.1:0"]
    with Command("serve", "--taskset", f"{TASKSETS}:Echo", "--inference-url", engine.url, *bind, *flags) as command:
        assert command.wait() != 0
        assert len(command.lines) == 1
        assert said in command.log


def test_an_edit_to_the_taskset_or_a_second_server_cannot_take_over(engine, tmp_path):
    (copy := tmp_path / "copy.py").write_text(TASKSETS.read_text())
    flags = ("--taskset", f"{copy}:Echo", "--inference-url", engine.url, "--bind", f"ipc://{tmp_path}/s")
    with Serve(*flags) as server:
        with Command("serve", *flags) as second:
            assert second.wait() != 0
            assert "already in use" in second.log
        copy.write_text(TASKSETS.read_text().replace("rollout.reply == task.prompt", "5"))
        server.workers()[0].kill()
        wait_for(lambda: "taskset code differs" in server.log)


def test_an_endpoint_without_token_ids_is_announced_and_gives_no_branches():
    with EchoEngine(token_ids=False) as engine, serve(engine) as server, Client(server.address) as client:
        assert "NO TOKEN IDS" in server.log
        [output] = client.rollouts([3])
        assert (output.reward, output.branches) == (1, [])


def test_an_inference_outage_holds_the_queue(engine, meanwhile):
    flags = ("--worker.concurrency", "4", "--retries.model.max-retries", "1", "--metrics-bind", "127.0.0.1:0")
    with serve(engine, *flags) as server, Client(server.address) as client:
        engine.stop()
        reader = meanwhile(client.rollouts(range(50)))
        wait_for(lambda: client.status().state == "paused")
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"{server.metrics}/readyz")
        server.workers()[0].kill()  # its replacement has to start without the engine
        wait_for(lambda: (status := client.status()).workers_lost and status.state == "paused")
        assert client.status().queued == 46
        engine.start()
        assert_each_once(reader.result(), range(50))


def test_sigterm_finishes_what_is_running_and_a_second_signal_does_not(engine, meanwhile):
    for signals in (1, 2):
        with serve(engine) as server, Client(server.address) as client:
            reader = held_rollouts(client, engine, meanwhile)
            descendants = server.descendants()
            server.process.terminate()
            wait_for(lambda: client.status().state == "draining")
            if signals == 1:
                engine.gate.set()
                assert_each_once(reader.result(), range(20))
            else:
                server.process.terminate()
            assert server.wait() == 0
            assert reader.done() == (signals == 1)
            assert not any(map(alive, descendants))


TRAINER = """
import sys
from envserver import Client
client = Client(sys.argv[1], reconnect_timeout=2)
outputs = client.rollouts([0, *[{"prompt": sys.argv[2]}] * 5])
next(outputs)
print("started", flush=True)
if input() == "go on":
    print(sum(output.reward for output in outputs))
"""


def trainer(server, prompt):
    argv = [sys.executable, "-c", TRAINER, server.address, prompt]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "started\n"
    return process


@pytest.mark.parametrize(("how", "lease"), [("exits", "3600"), ("is killed", "2")])
def test_a_trainer_that_goes_has_its_work_cancelled(engine, how, lease):
    with serve(engine, "--broker.client-lease", lease) as server, trainer(server, "hang") as process:
        wait_for(lambda: len(engine.calls) == 6)
        process.kill() if how == "is killed" else process.communicate("leave\n")
        wait_for(lambda: engine.aborted == 5)


def test_a_trainer_loses_nothing_while_it_is_busy_or_frozen_for_longer_than_every_limit(engine):
    with serve(engine, "--broker.client-lease", "3", "--worker.concurrency", "1") as server:
        with Client(server.address) as client:
            outputs = client.rollouts(range(10))
            first = next(outputs)
            time.sleep(4)
            assert_each_once([first, *outputs], range(10))
            assert len(engine.calls) == 10

        async def first_only(body):
            await engine._echo(
                body if body["messages"][0]["content"] == "say 0" else {"messages": [{"content": "hang"}]}
            )
            return "say 0"

        script, engine.script = engine.script, first_only
        with trainer(server, "late") as process:
            psutil.Process(process.pid).suspend()
            wait_for(lambda: engine.aborted)
            engine.script = script
            psutil.Process(process.pid).resume()
            assert process.communicate("go on\n")[0] == "5.0\n"
