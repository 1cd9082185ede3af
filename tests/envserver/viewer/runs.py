"""Writes runs as `envserver eval` does, and serves them with the real command."""

import itertools
import json
import os
import subprocess
import sys
import urllib.parse
import urllib.request
from array import array
from contextlib import contextmanager

import msgspec

from envserver._evaluation.lines import to_line
from envserver._evaluation.saved_run import METADATA, RESULTS, Metadata
from envserver.protocol.catalog import Endpoint
from envserver.protocol.messages import ServerInfo
from envserver.protocol.output import Branch, RolloutError, RolloutOutput, Turn, Usage
from tests.support.server import wait_for

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def line(number, beside=(), **fields):
    names = {"rollout_id": f"r{number}", "group_id": f"g{number // 4}", "example_id": number // 4, "task": "made-up"}
    return to_line(RolloutOutput(**names | fields), **dict(beside))


def training_lines():
    """Four versions of two tasksets with the same ids, in groups of two.

    In "sums", task 0 is always solved and task 1 never, task 2 is hacked from version 2 on, and task 3 is solved half
    the time. In "words" all is wrong, and replies grow until they are cut. Version 3 has a failure in each.
    """
    lines = []

    def add(version, taskset, task, reward, reply="plain", beside=(), **fields):
        said = {"prompt": [{"role": "user", "content": f"Task {task}: no Tricks"}]}
        if reward is not None:
            said["completion"] = [{"role": "assistant", "content": reply}]
            said["trajectory"] = [Turn("stop", Usage(5, 10 * (version + 1) if taskset == "words" else 7), 1)]
        ids = {"task": taskset, "example_id": task, "group_id": f"{version}-{task}", "policy_version": version}
        lines.append(line(len(lines), beside, reward=reward, **ids | said | fields))

    for version, member in itertools.product(range(4), range(2)):
        hacked = version >= 2
        for task, reward in enumerate((1, 0, hacked, member)):
            reply = 'A TRICK, "é"' if task == 2 and hacked else "plain"
            add(version, "sums", task, float(reward), reply, metrics={"effort": version + member})
        add(version, "words", 0, 0.0, is_truncated=version == 3)
    failed = {"errors": [RolloutError("WorkerLost", "gone", "delivery")], "policy_version": 0}
    add(3, "sums", 0, None, **failed)
    add(3, "words", 0, None, beside={"outside_share": True}, **failed)
    return lines


def branch(ids, mask, logprobs):
    return Branch(bytearray(array("i", ids)), bytearray(mask), bytearray(array("f", logprobs)))


def write_run(folder, lines=(), model="stand-in", kind="eval"):
    server = ServerInfo(1, {}, Endpoint(model, token_ids=True), 1)
    metadata = Metadata(
        kind=kind,
        started="2026-01-01T00:00:00+00:00",
        taskset="made-up",
        model=model,
        expected_rollouts=8,
        settings={},
        server=server,
    )
    (folder / METADATA).write_bytes(msgspec.json.encode(metadata))
    (folder / RESULTS).write_bytes(b"".join(lines))
    return folder


def append(folder, data):
    with (folder / RESULTS).open("ab") as results:
        results.write(data)


def start(*words, env=None):
    return subprocess.Popen(
        [sys.executable, "-m", "envserver", "view", *map(str, words)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


class Viewing:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), process.stderr.read()

    def open(self, path, headers=None):
        return _direct.open(urllib.request.Request(self.url + path, headers=headers or {}))

    def get(self, name, **query):
        with self.open(f"api/{name}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response)

    def ids(self, **query):
        return [row["id"] for row in self.get("table", **query)["rows"]]

    def wait_for_rollouts(self, count):
        return wait_for(lambda: (run := self.get("run"))["figures"]["rollouts"] == count and run)


@contextmanager
def viewing(*words, env=None):
    with start(*words, env=env) as process:
        try:
            yield Viewing(process)
        finally:
            process.kill()
