"""A real gateway in front of a real server, with the real client of verifiers 0.4.0, and with bare frames."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from itertools import compress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from tests.support import peers
from tests.support.engine import Fail, Say, StandIn
from tests.support.server import TIMEOUT, Command, Serve, free_address, wait_for

HERE = Path(__file__).parent
STRAIGHT, HANG = 0, 4


async def script(body):
    messages = body["messages"]
    if messages[1]["content"] == "hang":
        await asyncio.Event().wait()
    if messages[1]["content"] == "refused":
        return Fail(400)
    return Say(tool_calls=[("look", {})]) if len(messages) == 2 else f"After {messages[-1]['content']}"


def calls_for(engine, word):
    return [call for call in engine.calls if call.body["messages"][1]["content"] == word]


@contextlib.contextmanager
def gateway(server, *flags):
    with Command("gateway", "--server", server, "--listen", "tcp://127.0.0.1:0", *flags) as command:
        command.address = command.wait_until_ready()["address"]
        yield command


def serve(engine, *flags):
    tasksets = [f"--tasksets.{name.lower()}={HERE / 'served.py'}:{name}" for name in ("Plays", "Grouped", "Duel")]
    return Serve(*tasksets, "--inference-url", engine.url, *flags)


@pytest.fixture(scope="module")
def stack():
    with StandIn(script) as engine, serve(engine) as server, gateway(server.address) as front:
        yield SimpleNamespace(engine=engine, server=server, address=front.address)


class Bare:
    def __init__(self, address):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.rcvtimeo, self.socket.linger = TIMEOUT * 1000, 0
        self.socket.connect(address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, method, body, request_id=b"1"):
        payload = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
        self.socket.send_multipart([request_id, method, payload])

    def reply(self):
        while (frames := self.socket.recv_multipart())[1] != b"reply":
            self.delta = msgspec.msgpack.decode(frames[2])
        return msgspec.msgpack.decode(frames[2])

    def ask(self, method, body):
        self.send(method, body)
        return self.reply()

    def run_of(self, example_id):
        task = self.ask(b"describe", {"taskset": "plays"}) | {"example_id": example_id}
        return {"task_data": task, "client": {"type": "train"}, "model": "stand-in", "sampling": {}}


def check_tokens(trace, calls, last_of_each_branch):
    assert [ids for ids, _, _ in trace["branches"]] == [
        calls[last].prompt_ids + calls[last].token_ids for last in last_of_each_branch
    ]
    trained = [pair for ids, mask, logs in trace["branches"] for pair in compress(zip(ids, logs, strict=True), mask)]
    assert sorted(trained) == sorted(pair for call in calls for pair in zip(call.token_ids, call.logprobs, strict=True))
    assert (trace["turns"], trace["output_tokens"]) == (len(calls), len(trained))


def test_the_real_client_gets_exact_tokens_and_errors_and_can_cancel(stack, tmp_path):
    python, engine = peers.gateway_client_python(), stack.engine
    shim = subprocess.check_output([sys.executable, "-m", "envserver", "gateway", "--print-shim"])
    (tmp_path / "served_tasks.py").write_bytes(shim)
    engine.calls.clear()
    aborted = engine.aborted
    with StandIn() as decoy:
        command = [python, HERE / "their_trainer.py", stack.address, decoy.url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=peers.environment(tmp_path, tmp_path), **pipes) as trainer:
            straight, fork, broken, refused, duel = json.loads(trainer.stdout.readline())
            wait_for(lambda: calls_for(engine, "hang"))
            print(file=trainer.stdin, flush=True)
            wait_for(lambda: engine.aborted > aborted)
        assert trainer.returncode == 0
        assert not decoy.calls
    moves = [call for call in engine.calls if call.body["messages"][-1]["content"] in ("a", "b")]
    assert [(trace["agent"], trace["reward"]) for trace in duel["traces"]] == [("a", 1), ("b", -1)]
    for trace, move in zip(duel["traces"], moves, strict=True):
        check_tokens(trace, [move], [0])
        engine.calls.remove(move)

    assert all(episode["same_task"] for episode in (straight, fork, broken, refused))
    [trace], calls = straight["traces"], calls_for(engine, "straight")
    check_tokens(trace, calls, [2])
    assert (straight["ok"], trace["has_error"], trace["reward"], trace["metrics"]["turns"]) == (True, False, 1.5, 3)
    assert (trace["info"], trace["tools"]) == ({"word": "straight"}, ["look"])
    assert trace["roles"] == [["system", "user", "assistant", "tool", "assistant", "user", "assistant"]]
    assert calls[0].body.items() >= {"temperature": 0.7, "max_tokens": 99}.items()
    assert "salt-0" in calls[0].body["cache_salt"]

    [trace] = fork["traces"]
    check_tokens(trace, calls_for(engine, "fork"), [2, 3])
    assert [len(roles) for roles in trace["roles"]] == [5, 7]

    for episode, kind in ((broken, "ScoringError"), (refused, "InferenceError")):
        assert (episode["ok"], episode["errors"], episode["traces"]) == (False, [kind], [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task_data": {"idx": 0, "prompt": "from another taskset"}}, "--print-shim"),
        ({"sampling": {"temperature": -1}}, "temperature"),
        ({"sampling": {"n": 2}}, "would not be exact"),
        ({"model": None}, "model"),
    ],
)
def test_a_bad_run_is_refused(stack, change, words):
    with Bare(stack.address) as client:
        assert words in client.ask(b"run", client.run_of(STRAIGHT) | change)["error"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"fingerprint": "stale"}, "have changed"),
        ({"system_prompt": "Be long."}, "prompts are the server's"),
        ({"example_id": 99}, "99"),
        ({"taskset": "grouped"}, "group rewards"),
        ({"taskset": "other"}, "plays, grouped"),
    ],
)
def test_a_task_that_is_not_the_servers_is_refused(stack, change, words):
    with Bare(stack.address) as client:
        run = client.run_of(STRAIGHT)
        assert words in client.ask(b"run", run | {"task_data": run["task_data"] | change})["error"]


def test_it_keeps_serving_after_bad_frames(stack):
    with Bare(stack.address) as client:
        client.socket.send_multipart([b"two", b"frames"])
        assert not client.ask(b"run", b"\xc1")["success"]
        assert "unknown method" in client.ask(b"\xff", {})["error"]
        assert "may have" in client.ask(b"run", bytes(2 << 20))["error"]
        assert client.ask(b"cancel", {"request_id": "gone"}) == {"success": True, "cancelled": False}
        client.send(b"run", client.run_of(STRAIGHT), request_id=b"\xff")
        assert client.reply()["head"]["ok"]


def test_shutting_down_answers_what_is_open(stack):
    with gateway(stack.server.address, "--drain-wait", 0) as front, Bare(front.address) as client:
        before = len(calls_for(stack.engine, "hang"))
        client.send(b"run", client.run_of(HANG))
        wait_for(lambda: len(calls_for(stack.engine, "hang")) > before)
        front.process.send_signal(signal.SIGTERM)
        assert "shut down" in client.reply()["error"]
        assert front.wait() == 0


def test_it_waits_for_its_server_and_refuses_to_train_without_token_ids():
    address = free_address()
    with gateway(address) as front, Bare(front.address) as client, StandIn(script, token_ids=False) as engine:
        with Bare(front.address) as early:
            early.send(b"health", {})
            assert not early.socket.poll(500)
        with serve(engine, "--bind", address):
            run = client.run_of(1)
            assert client.ask(b"health", {}) == {"success": True}
            assert "no token ids" in client.ask(b"run", run)["error"]
            assert client.ask(b"run", run | {"client": {"type": "eval"}})["head"]["ok"]
    assert [node["parent"] for node in client.delta["nodes"]] == [None, 0, 1, 2, 3, 2, 5, 4, 7]


def test_it_listens_on_loopback_unless_told_otherwise():
    with Command("gateway", "--listen", "tcp://0.0.0.0:0") as command:
        assert command.wait() == 1
    assert "--insecure" in command.log
