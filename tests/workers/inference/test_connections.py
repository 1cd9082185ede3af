"""The HTTP client, against servers that write exact bytes."""

import asyncio
import contextlib
import gzip
import re
import socket
import ssl
import struct
import subprocess
import sys
import zlib

import pytest
import uvloop

from envserver.workers.inference import connections
from envserver.workers.inference.http import Http, HttpFailure

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
HANG_UP = object()


def encoded(name, body):
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: %b\r\nContent-Length: %d\r\n\r\n%b" % (name, len(body), body)


def resolve_to(monkeypatch, *hosts):
    async def look_up(self, host, port, **options):
        found = [host] if host in hosts else hosts  # uvloop also looks up the address that it connects to
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (each, port)) for each in found]

    monkeypatch.setattr(type(asyncio.get_running_loop()), "getaddrinfo", look_up)


class Server:
    """Answers each request with the next script: pieces to write, and perhaps a hang-up."""

    def __init__(self, scripts):
        self.scripts, self.requests, self.connections, self.ended = list(scripts), [], 0, asyncio.Event()

    async def talk(self, reader, writer):
        self.connections += 1
        self.writer = writer
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"Content-Length: (\d+)", head)
                self.requests.append(head + await reader.readexactly(int(length[1]) if length else 0))
                for piece in self.scripts.pop(0):
                    if piece is HANG_UP:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0.01)
        self.ended.set()


@contextlib.asynccontextmanager
async def serving(*scripts, tls=None):
    server, http = Server(scripts), Http()
    listener = await asyncio.start_server(server.talk, "127.0.0.1", 0, ssl=tls)
    server.url = f"{'https' if tls else 'http'}://localhost:{listener.sockets[0].getsockname()[1]}"
    server.http = http
    server.send = lambda url="", body=1, headers=(): http.send(url or server.url, body, dict(headers), 30)
    with contextlib.closing(listener):
        try:
            yield server
        finally:
            await http.close()


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.mark.parametrize(
    ("script", "connections"),
    [
        ([OK], 1),
        ([OK[at : at + 7] for at in range(0, len(OK), 7)], 1),
        ([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n", b"1\r\nk\r\n0\r\n\r\n"], 1),
        ([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2 \r\nok\r\n0\r\n\r\n"], 1),
        ([OK.replace(b"\r\n", b"\n")], 1),
        ([OK.replace(b"OK", b"OK\r\nX-Folded: a\r\n b\x01")], 1),
        ([encoded(b"gzip", gzip.compress(b"ok", mtime=0))], 1),
        ([encoded(b"Deflate", zlib.compress(b"ok"))], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", OK], 1),
        ([OK.replace(b"OK", b"OK\r\nConnection: close")], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\no", b"k", HANG_UP], 2),
        ([OK + OK.replace(b"ok", b"no")], 2),
        ([OK + b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"], 2),
    ],
)
def test_a_reply_is_read_in_any_framing_and_only_a_clean_connection_is_used_again(run, script, connections):
    async def check():
        async with serving(script, script) as server:
            assert [await server.send(), await server.send()] == [b"ok", b"ok"]
            assert server.connections == connections

    run(check())


@pytest.mark.parametrize(
    "script",
    [
        [HANG_UP],
        [OK[:20], HANG_UP],
        [OK[:-1], HANG_UP],
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", HANG_UP],
        [b"HTTP/1.1 100 Continue\r\n\r\n", HANG_UP],
        [encoded(b"gzip", gzip.compress(b"ok", mtime=0)[:-4])],
        [b"SSH-2.0-OpenSSH\r\n"],
    ],
)
def test_a_broken_reply_is_a_failure_that_may_be_retried(run, script):
    async def check():
        async with serving(script, [OK]) as server:
            with pytest.raises(HttpFailure, match="no whole reply") as failure:
                await server.send()
            assert failure.value.retryable
            assert await server.send() == b"ok"

    run(check())


def test_cancelling_hangs_up_and_a_late_reply_reaches_nobody(run):
    async def check():
        async with serving([], [OK]) as server:
            sending = asyncio.create_task(server.send())
            while not server.requests:
                await asyncio.sleep(0.01)
            sending.cancel()
            await server.ended.wait()
            assert (await server.send(), server.connections) == (b"ok", 2)

    run(check())


@pytest.mark.parametrize("script", [[OK, OK.replace(b"ok", b"no")], [OK, HANG_UP], [OK]])
async def test_an_idle_connection_is_dropped_if_it_speaks_closes_or_grows_old(script, monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_LIFE", 0.05 if script == [OK] else 60)
    async with serving(script, [OK]) as server:
        await server.send()
        await (asyncio.sleep(0.2) if HANG_UP in script else server.ended.wait())
        assert (await server.send(), server.connections) == (b"ok", 2)


def test_a_connection_that_has_just_been_reset_is_not_used(run):
    async def check():
        async with serving([OK], [OK]) as server:
            await server.send()
            sock = server.writer.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.writer.transport.abort()
            [connection] = server.http._connections._open
            while not connection._transport.is_closing():  # the protocol hears of it a turn later
                await asyncio.sleep(0)
            assert await server.send() == b"ok"

    run(check())


async def test_only_a_get_is_sent_again_when_a_kept_connection_breaks():
    async with serving([OK], [HANG_UP], [OK], [HANG_UP], [OK]) as server:
        assert [await server.send(body=None), await server.send(body=None)] == [b"ok", b"ok"]
        with pytest.raises(HttpFailure, match="no whole reply"):
            await server.send()


async def test_a_refusal_with_no_body_and_no_length_keeps_its_status():
    async with serving([b"HTTP/1.0 401 Unauthorized\r\n\r\n", HANG_UP]) as server:
        with pytest.raises(HttpFailure, match="HTTP 401"):
            await server.send()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
async def test_connections_are_spread_over_the_addresses_of_a_name(monkeypatch):
    second = Server([[OK]] * 4)
    async with serving(*[[OK]] * 4) as first:
        with contextlib.closing(await asyncio.start_server(second.talk, "127.0.0.2", first.url.rpartition(":")[2])):
            resolve_to(monkeypatch, "127.0.0.1", "127.0.0.2")
            await asyncio.gather(*(first.send() for _ in range(4)))
    assert (first.connections, second.connections) == (2, 2)


async def test_a_login_in_the_url_is_sent_and_never_shown():
    async with serving([b"HTTP/1.1 429 Slow\r\nretry-after: 7\r\nContent-Length: 0\r\n\r\n"]) as server:
        with pytest.raises(HttpFailure) as failure:
            await server.send(server.url.replace("//", "//me:s%40cret@") + "/a b/é?x=1", None)
    assert server.requests[0].startswith(b"GET /a%20b/%C3%A9?x=1 HTTP/1.1\r\nHost: localhost:")
    assert b"Authorization: Basic bWU6c0BjcmV0\r\n" in server.requests[0]
    assert ("cret" in str(failure.value), failure.value.retry_after) == (False, 7)


async def test_a_header_cannot_hold_a_line_break():
    async with serving() as server:
        with pytest.raises(ValueError, match="control character"):
            await server.send(headers={"X-Session-ID": "a\r\nX-Other: b"})
        assert not server.connections


@pytest.mark.parametrize(
    "url", ["localhost:1/v1", "ftp://localhost/", "http://", "http://localhost:port/", "http://[/"]
)
async def test_a_bad_url_is_named(url):
    async with serving() as server:
        with pytest.raises(HttpFailure, match="not an http or https URL"):
            await server.send(url)


def test_https_needs_a_certificate_that_is_trusted_for_the_name(run, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -addext"
    command = [*request.split(), "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(connections, "_tls", connections._tls.__wrapped__)

    async def check():
        async with serving([OK], [OK], [OK], tls=tls) as server:
            with pytest.raises(HttpFailure, match="certificate verify failed"):
                await server.send()
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            with pytest.raises(HttpFailure, match="mismatch"):
                await server.send(server.url.replace("localhost", "127.0.0.1"))
            assert [await server.send(body="x" * 2**20), await server.send()] == [b"ok", b"ok"]
            resolve_to(monkeypatch, "127.0.0.1")
            assert await server.send(server.url.replace("localhost", "localhost.")) == b"ok"

    run(check())
