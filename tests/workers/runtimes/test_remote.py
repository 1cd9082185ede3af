"""What the modal and prime runtimes share, through the stand-ins; and, with `-m live`, on the real services."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import random
import socket

import pytest

from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.labels import Label
from envserver.workers.runtimes.reaper import collect
from envserver.workers.runtimes.remote import base as remote
from envserver.workers.runtimes.remote import wire
from envserver.workers.runtimes.remote.link import GUEST_SOURCE, GuestLink, Stream, guest_command
from tests.support import remote_machine as images
from tests.support.modal_fake import modal_service
from tests.support.prime_service import prime_service
from tests.support.runtimes import RuntimeCase, open_pool

SERVICES = {"modal": modal_service, "prime": prime_service}
# Sends argv[2] bytes on each of argv[3] connections at once, half-closes, and checks the digest that comes back.
CLIENT = """
import concurrent.futures, hashlib, os, socket, sys
def trial(_):
    data = os.urandom(int(sys.argv[2]))
    with socket.create_connection(("127.0.0.1", int(sys.argv[1].rpartition(":")[2]))) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read() == hashlib.sha256(data).digest()
print(sum(concurrent.futures.ThreadPoolExecutor(20).map(trial, range(int(sys.argv[3])))))
"""


@pytest.fixture(params=SERVICES)
def name(request):
    return request.param


@pytest.fixture
def service(name):
    with SERVICES[name]() as service:
        yield service


@pytest.fixture
async def pool(name, service):
    async with open_pool(RuntimeCase(name)) as pool:
        yield pool


@pytest.fixture
async def digest_port():
    async def answer(reader, writer):
        writer.write(hashlib.sha256(await reader.read()).digest())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


async def digests(runtime, url, size, count):
    result = await runtime.run(["python3", "-c", CLIENT, url, str(size), str(count)])
    return result.stdout.strip() or result.stderr


async def test_the_tunnel_keeps_many_connections_apart(pool, digest_port):
    runtime = await pool.acquire(Sandbox())
    assert await digests(runtime, await runtime.reach(digest_port), 100_000, 150) == "150"


async def test_a_port_that_nobody_serves_ends_the_connection(pool):
    runtime = await pool.acquire(Sandbox())
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        assert await digests(runtime, await runtime.reach(nobody_listens.getsockname()[1]), 10, 1) != "1"


async def test_the_guest_cannot_open_a_port_that_was_not_reached(pool):
    runtime = await pool.acquire(Sandbox())
    with socket.create_server(("127.0.0.1", 0)) as private, socket.create_server(("127.0.0.1", 0)) as proxy:
        await runtime.reach(proxy.getsockname()[1])
        link = await runtime._linked()
        for number, server in ((1, private), (3, proxy)):
            server.setblocking(False)
            link._take(wire.OPEN, number, b"%d" % server.getsockname()[1])
        (await asyncio.get_running_loop().sock_accept(proxy))[0].close()
        with pytest.raises(BlockingIOError):
            private.accept()


async def test_no_network_means_no_tunnel(pool, digest_port):
    with pytest.raises(SandboxError, match="none"):
        await (await pool.acquire(Sandbox(network="none"))).reach(digest_port)


@pytest.mark.parametrize(
    ("name", "script"),  # the fake's streams are sockets, which /proc cannot open
    [("modal", "kill -9 $PPID"), ("prime", "kill -9 $PPID"), ("prime", "echo not a frame > /proc/$PPID/fd/1")],
)
async def test_a_command_that_breaks_the_guest_is_a_result_and_the_sandbox_works_on(pool, digest_port, script):
    runtime = await pool.acquire(Sandbox())
    url = await runtime.reach(digest_port)
    await runtime.write("answer", "kept")
    assert (await runtime.run(f"{script}; sleep 20")).exit_code == 137
    assert await runtime.read("answer") == b"kept"
    assert await digests(runtime, url, 10, 1) == "1"


async def test_kill_all_ends_a_detached_process_that_has_no_mark(pool):
    runtime = await pool.acquire(Sandbox())
    pid = (await runtime.run("env -i setsid sleep 999 >/dev/null 2>&1 & echo $!")).stdout.strip()
    assert (await runtime.run(f"test -e /proc/{pid}")).exit_code == 0
    assert await runtime.kill_all()
    assert (await runtime.run(f"test -e /proc/{pid}")).exit_code == 1  # not even a zombie


async def test_a_new_guest_ends_the_one_before(pool):
    runtime = await pool.acquire(Sandbox())
    command = ["sh", "-c", '"$@"; sleep 20', "sh", *guest_command(runtime.label.serial)]
    assert (await runtime.run(command, stdin=GUEST_SOURCE)).exit_code == 137


async def test_a_sandbox_that_the_provider_loses_is_a_fault(pool, service):
    runtime = await pool.acquire(Sandbox())
    process = await runtime.background("sleep 100")
    await service.lose_sandboxes()
    with pytest.raises(SandboxError):
        await process.wait()
    with pytest.raises(SandboxError):
        await runtime.read("answer")


async def silence(runtime, monkeypatch):
    """Leaves the stream open and mute, until a kill has given up on it."""
    process = await runtime.background("sleep 100")
    with monkeypatch.context() as patch:
        patch.setattr(runtime._link, "_send", lambda data: None)
        patch.setattr(remote, "_KILL_TIMEOUT", 0.01)
        await process.kill()
    return process


async def test_a_silent_guest_is_replaced(pool, monkeypatch):
    runtime = await pool.acquire(Sandbox())
    process = await silence(runtime, monkeypatch)
    assert await process.wait() == 137
    assert (await runtime.run("echo back")).stdout == "back\n"


async def test_a_silent_provider_is_a_fault_and_not_the_policys_time(pool, monkeypatch):
    runtime = await pool.acquire(Sandbox())
    process = await silence(runtime, monkeypatch)
    monkeypatch.setattr(runtime, "execute", lambda argv: asyncio.Event().wait())
    monkeypatch.setattr(remote, "_RELINK_TIMEOUT", 0.01)
    for step in (process.wait, lambda: runtime.run("true")):
        with pytest.raises(SandboxError, match="did not answer"):
            await asyncio.wait_for(step(), 20)


async def test_a_provider_that_falls_silent_during_a_command_is_not_a_time_out(pool, monkeypatch):
    runtime = await pool.acquire(Sandbox())
    monkeypatch.setattr(runtime._link, "_send", lambda data: None)
    monkeypatch.setattr(runtime, "execute", lambda argv: asyncio.Event().wait())
    monkeypatch.setattr(remote, "_KILL_TIMEOUT", 0.01)
    monkeypatch.setattr(remote, "_RELINK_TIMEOUT", 0.01)
    with pytest.raises(SandboxError, match="did not answer"):
        await runtime.run("true", timeout=0.05)


async def test_a_flood_of_output_is_counted_but_does_not_cross(pool, monkeypatch):
    crossed = []
    feed = wire.Frames.feed
    monkeypatch.setattr(wire.Frames, "feed", lambda self, data: crossed.append(len(data)) or feed(self, data))
    result = await (await pool.acquire(Sandbox())).run("head -c 100000000 /dev/zero; printf end")
    assert f"[{100_000_003 - pool.config.output_limit} bytes left out]" in result.stdout
    assert result.stdout.endswith("end")
    assert sum(crossed) < 50_000_000


async def test_a_large_file_round_trips(pool):
    runtime, data = await pool.acquire(Sandbox()), random.Random(0).randbytes(6_000_000)
    await runtime.write("large", data)
    assert await runtime.read("large") == data


async def test_closing_outlasts_an_sdk_that_swallows_a_cancellation():
    writing = asyncio.Event()

    async def write(data):
        writing.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)

    link = GuestLink(Stream(write, asyncio.StreamReader(), asyncio.StreamReader()), itertools.count(1), ())
    await writing.wait()
    await asyncio.wait_for(link.close(), 60)
    assert await link.ask(wire.KILL, "1") is None


async def test_commands_start_in_the_images_own_workdir(pool):
    for asked, wanted in ((None, "/project"), ("/other", "/other")):
        runtime = await pool.acquire(Sandbox(image=images.IMAGE_WITH_WORKDIR, workdir=asked))
        assert (runtime.workdir, (await runtime.run("pwd")).stdout) == (wanted, f"{wanted}\n")
    assert (await pool.acquire(Sandbox())).workdir == "/workspace"


async def test_an_old_python_is_passed_over_and_stays_first_for_commands(pool):
    runtime = await pool.acquire(Sandbox(image=images.IMAGE_WITH_OLD_PYTHON))
    assert (await runtime.run("python3 -V; ls -A /tmp")).stdout == "Python 3.7\n"


async def test_an_image_needs_no_python(pool, digest_port):
    runtime = await pool.acquire(Sandbox(image=images.IMAGE_WITHOUT_PYTHON))
    assert (await runtime.run("python3 -V")).exit_code == 126
    port = (await runtime.reach(digest_port)).rpartition(":")[2]
    assert (await runtime.run("rm -r /tmp/.envserver-python; kill -9 $PPID; sleep 20")).exit_code == 137
    assert (await runtime.run(f"echo hello >/dev/tcp/127.0.0.1/{port}")).exit_code == 0


async def test_an_image_that_cannot_take_a_python_is_named_as_the_cause(pool, service):
    with pytest.raises(SandboxError, match=r"no Python 3.8 or later.*tar") as raised:
        await pool.acquire(Sandbox(image=images.IMAGE_WITHOUT_PYTHON_OR_TAR))
    assert not raised.value.retryable
    assert not service.running()


async def test_a_sandbox_whose_creation_went_unanswered_is_removed(pool, service):
    neighbour = await pool.acquire(Sandbox())
    service.lose_create_replies = True
    with pytest.raises(SandboxError, match="lost"):
        await pool.acquire(Sandbox())
    assert (len(service.requests), len(service.running())) == (2, 1)
    assert (await neighbour.run("true")).exit_code == 0


async def test_a_limit_that_the_provider_lacks_is_refused(pool):
    with pytest.raises(ConfigError, match="cannot limit processes"):
        pool.check(Sandbox(processes=10))


async def test_only_orphans_are_reaped(name, pool, service, monkeypatch):
    mine = [await pool.acquire(Sandbox()) for _ in range(2)]
    new = Label.new
    monkeypatch.setattr(Label, "new", lambda lease: dataclasses.replace(new(-1), host="0" * 12))
    await pool.acquire(Sandbox())
    orphan = service.running()[-1]
    assert [(found.id, found.error) for found in await collect(True, {name: {}})] == [(orphan, None)]
    assert set((await mine[0].existing(pool.config)).values()) == {str(runtime.label) for runtime in mine}
    await mine[0].remove(pool.config, orphan)  # another worker may get there first


@pytest.mark.live
async def test_the_real_service(name, digest_port):
    """Makes one small sandbox, at your cost, with the credentials that the provider's SDK finds."""
    async with open_pool(RuntimeCase(name), lease=900) as pool:
        runtime = await pool.acquire(Sandbox())
        await runtime.write("data", data := random.randbytes(3_000_000))
        assert await runtime.read("data") == data
        assert await digests(runtime, await runtime.reach(digest_port), 100_000, 5) == "5"
        assert (await runtime.run("sleep 100", timeout=2)).timed_out
        outward = "import urllib.request as r; r.urlopen('https://example.com', timeout=10)"
        assert (await runtime.run(["python3", "-c", outward])).exit_code != 0
        assert str(runtime.label) in (await runtime.existing(pool.config)).values()
