"""A client written from docs/reference/wire.md alone. It shares no code, and no codec, with envserver."""

import json
import struct
import time
import uuid
from pathlib import Path

import msgpack
import zmq

VERSION = b"envserver/1"
TIMEOUT = 90


class WireClient:
    """Does its work, pings included, only inside `until`. `answers` has how each request ended."""

    def __init__(self, address, key=None):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.routing_id = uuid.uuid4().hex.encode()
        if key:
            keys = json.loads(Path(key).read_text())
            self.socket.curve_publickey = keys["public"].encode()
            self.socket.curve_secretkey = keys["secret"].encode()
            self.socket.curve_serverkey = keys["server"].encode()
        self.socket.connect(address)
        self.open = {}
        self.answers = {}
        self.latest = {}
        self.next_id = 0
        self.policy = []
        self._ping_at = 0

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close(linger=0)

    def send(self, *messages, payloads=()):
        self.socket.send_multipart([VERSION, msgpack.packb(messages), *map(msgpack.packb, payloads)])

    def info(self):
        return self.until(lambda: self.latest.get("inforeply", {}).get("info"), repeat=[{"type": "getinfo"}])

    def run(self, taskset, example_id, payload=None, **fields):
        """Opens a request, and returns its id."""
        id, self.next_id = self.next_id, self.next_id + 1
        message = {"type": "run", "id": id, "taskset": taskset, "example_id": example_id, "group": uuid.uuid4().hex}
        self.open[id] = (message | fields, payload or {})
        self._send_run(id)
        return id

    def answer(self, id):
        return self.until(lambda: self.answers.get(id))

    def cancel(self, id):
        del self.open[id]
        self.send({"type": "cancel", "ids": [id]})

    def set_policy(self, **state):
        revision = self.policy[0]["revision"] + 1 if self.policy else 1
        self.policy = [{"type": "setpolicy", "revision": revision, **state}]
        self.send(*self.policy)
        self.until(lambda: self.latest.get("policyset", {}).get("revision") == revision)

    def until(self, condition, repeat=()):
        """Returns the condition's first true value. `repeat` goes out with each ping."""
        deadline = time.monotonic() + TIMEOUT
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out waiting"
            if time.monotonic() >= self._ping_at:
                self._ping(repeat)
            if self.socket.poll(20):
                self._receive(*self.socket.recv_multipart())
        return value

    def _send_run(self, id):
        message, payload = self.open[id]
        self.send(*self.policy, message, payloads=[payload])

    def _ping(self, extra):
        pong = self.latest.get("pong", {})
        seen = {"epoch": pong.get("epoch", 0), "seen": pong.get("mark", 0)}
        self.send(*self.policy, *extra, {"type": "ping", "open": list(self.open), "next_id": self.next_id, **seen})
        self._ping_at = time.monotonic() + 1

    def _receive(self, version, header, *payloads):
        assert version == VERSION
        payloads = iter(payloads)
        for message in msgpack.unpackb(header):
            kind, id = message["type"], message.get("id")
            self.latest[kind] = message
            if kind == "result":
                message["rollouts"] = msgpack.unpackb(next(payloads))
            if kind in ("result", "failed"):
                self.send({"type": "ack", "ids": [id]})
            is_final = kind in ("result", "failed") or (kind == "refused" and message["code"] != "busy")
            if is_final:
                for ended in list(self.open) if id is None else self.open.keys() & {id}:
                    del self.open[ended]
                    self.answers[ended] = message
            if kind == "pong":
                for missing in sorted(self.open.keys() & message.get("missing", [])):
                    self._send_run(missing)


def tokens(branch):
    """A branch's ids, loss mask and logprobs, as lists."""
    count = len(branch["loss_mask"])
    ids, logprobs = struct.unpack(f"<{count}i", branch["token_ids"]), struct.unpack(f"<{count}f", branch["logprobs"])
    return list(ids), list(branch["loss_mask"]), list(logprobs)
