"""The folders that a real server uses."""

import os
import signal
from pathlib import Path

from envserver import Client
from envserver._broker.access import make_keys
from tests.e2e.echo import EchoEngine, assert_each_once, serve


def test_a_tmpdir_too_long_for_a_socket_works_and_nothing_is_left(tmp_path):
    (temp := tmp_path / ("é" * 50)).mkdir()
    with EchoEngine() as engine, serve(engine, env=os.environ | {"TMPDIR": str(temp)}) as server:
        with Client(server.address) as client:
            assert_each_once(list(client.rollouts(range(3))), range(3))
        [address] = [word for word in server.workers()[0].cmdline() if word.startswith("ipc://")]
        folder = Path(address.removeprefix("ipc://")).parent
        assert folder.stat().st_mode & 0o777 == 0o700
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    assert not folder.exists()
    assert not list(temp.iterdir())


def test_keys_under_a_tilde_admit_their_client(tmp_path):
    _, key = make_keys(tmp_path / "keys", ["client"], [])
    with (
        EchoEngine() as engine,
        serve(engine, "--keys=~/keys", env=os.environ | {"HOME": str(tmp_path)}) as server,
        Client(server.address, key=key) as client,
    ):
        assert_each_once(list(client.rollouts([0])), [0])
