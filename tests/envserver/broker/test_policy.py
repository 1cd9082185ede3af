"""Pauses and versions, with real ledgers on links that lose nothing."""

import os
from itertools import pairwise

import pytest

from envserver import PauseLapsed
from envserver._broker.holders_file import HoldersFile
from envserver._broker.state import Remember, ToClient
from envserver.protocol import messages as wire
from envserver.protocol.ledger import Ledger
from envserver.protocol.policy import Holder
from envserver.protocol.status import Vitals
from tests.support.scheduling import CATALOG, Broker, new_scheduler

LEASE = 5


class World:
    def __init__(self):
        self.ledgers = {peer: Ledger() for peer in (b"x", b"y")}
        self.silent, self.file, self.epoch = set(), [], 0
        self.restart()

    def restart(self):
        self.epoch += 1
        self.scheduler, self.digest = new_scheduler(self.epoch, client_lease=LEASE)
        self.state = self.scheduler.state

    def settle(self):
        for peer in self.ledgers.keys() - self.silent:
            for letter in self.ledgers[peer].take_outbox():
                self.scheduler.from_client(peer, *letter)
        for command in self.scheduler.commands():
            if isinstance(command, ToClient):
                self.ledgers[command.peer].receive(command.message, command.payload)
            elif isinstance(command, Remember):
                self.file = command.holders

    def seconds(self, count):
        for _ in range(count):
            self.scheduler.tick(1)
            for peer in self.ledgers.keys() - self.silent:
                self.ledgers[peer].tick(1)
            self.settle()

    def call(self, peer, model=None, version=None, paused=None):
        answers = []
        self.ledgers[peer].set_policy(answers.append, version, paused, False, model)
        self.settle()
        [answer] = answers
        return answer

    def of(self, model):
        return self.state.models.get(model, self.state.policy)


def test_no_client_ends_anothers_pause():
    world = World()
    world.call(b"x", paused=True)
    world.call(b"y", version=3)
    world.call(b"y", paused=False)
    world.ledgers[b"y"].leave(None)
    world.seconds(2 * LEASE)
    assert world.of(None).paused
    world.call(b"x", paused=False)
    assert (world.of(None).paused, world.of(None).version) == (False, 3)


def test_a_model_has_its_own_pause_version_and_salt():
    world = World()
    world.call(b"x", "a", version=7, paused=True)
    world.call(b"y", "b", version=2)
    assert [(world.of(model).version, world.of(model).paused) for model in "abc"] == [(7, True), (2, False), (0, False)]
    salts = [{model: world.of(model).salt for model in "abc"}]
    for model in ("a", None):
        world.call(b"x", model, version=7)
        salts.append({model: world.of(model).salt for model in "abc"})
    changed = [[model for model in "abc" if old[model] != new[model]] for old, new in pairwise(salts)]
    assert changed == [["a"], ["a", "b", "c"]]
    world.seconds(1)
    assert [world.ledgers[b"y"].policy_version(model) for model in "abc"] == [7, 2, 7]
    world.call(b"x", paused=True)
    assert all(world.of(model).paused for model in "abc")


def test_a_models_pause_waits_for_its_own_calls_alone():
    broker = Broker(1)
    broker.scheduler.from_client(b"x", wire.SetPolicy(1, paused=True, drain=True, model="a"))
    for generating, confirmed in ((["a", "b"], False), (["b"], True)):
        broker.scheduler.from_worker(b"w0", wire.Pulse(1, 0, [], Vitals(model_calls=2), 1, generating))
        assert bool(broker.sent(wire.PolicySet)) == confirmed


def test_a_lapsed_pause_raises_once_and_the_call_takes_effect():
    world = World()
    for _ in range(2):
        assert world.call(b"x", "a", paused=True) is None
        world.silent = {b"x"}
        world.seconds(LEASE + 1)
        assert not world.of("a").paused
        world.silent = set()
        world.seconds(2)
        assert isinstance(world.call(b"x", "a", version=1), PauseLapsed)
        assert (world.of("a").version, world.of("a").paused) == (1, True)
        assert world.call(b"x", "a", paused=False) is None


@pytest.mark.parametrize("witness", ["file", "client", "worker"])
@pytest.mark.parametrize("returns_in_time", [True, False])
def test_a_restarted_broker_holds_a_model_for_its_trainers_lease(witness, returns_in_time):
    world = World()
    world.call(b"x", "a", version=7, paused=True)
    world.seconds(1)
    world.silent = {b"x"} if witness == "client" else {b"x", b"y"}
    world.restart()
    assert not world.of("a").paused
    if witness == "file":
        world.scheduler.await_holders(world.file)
    elif witness == "worker":
        world.scheduler.from_worker(b"w", wire.Join(2, 1, CATALOG, world.digest, world.file))
        world.scheduler.worker_exited(b"w", "it has said what it knew")
    world.seconds(LEASE)
    assert (world.of("a").paused, world.of("b").paused) == (True, False)
    if not returns_in_time:
        world.seconds(1)
        assert not world.of("a").paused
    world.silent = set()
    assert isinstance(world.call(b"x", "a", paused=False), PauseLapsed) != returns_in_time
    assert (world.of("a").version, world.of("a").paused) == (7, False)


def test_nobody_waits_for_a_trainer_that_has_closed():
    world = World()
    world.call(b"x", version=1)
    assert world.file
    world.ledgers[b"x"].leave(None)
    world.settle()
    assert not world.file


@pytest.mark.parametrize("first", [b"x", b"y"])
def test_a_restored_version_does_not_replace_a_later_one(first):
    world = World()
    world.call(b"x", version=3)
    world.call(b"y", version=5)
    world.restart()
    world.silent = world.ledgers.keys() - {first}
    world.seconds(1)
    world.silent = set()
    world.seconds(1)
    assert world.of(None).version == 5


def test_the_holders_file_is_for_one_address_and_may_be_stale_damaged_or_unwritable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    holders = [Holder("0123", "a"), Holder("0123")]
    HoldersFile("tcp://127.0.0.1:1").write(holders)
    assert [HoldersFile(f"tcp://127.0.0.1:{port}").read() for port in (1, 2)] == [holders, []]
    [path] = tmp_path.rglob("*.json")
    path.write_bytes(path.read_bytes()[:-3])
    assert HoldersFile("tcp://127.0.0.1:1").read() == []
    HoldersFile("tcp://127.0.0.1:1").write(holders)
    os.utime(path, (0, 0))
    assert HoldersFile("tcp://127.0.0.1:1").read() == [] and not path.exists()
    path.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    HoldersFile("tcp://127.0.0.1:1").write(holders)
    assert HoldersFile("tcp://127.0.0.1:1").read() == []
