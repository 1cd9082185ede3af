"""The traps in ZMQ's defaults."""

import asyncio

import pytest
import zmq

from envserver.protocol import framing
from envserver.protocol import messages as wire
from envserver.protocol.channel import Channel
from envserver.protocol.status import Vitals


@pytest.fixture
def sockets():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as dealer:
        router.router_mandatory, dealer.routing_id = 1, b"peer"
        router.linger = dealer.linger = 0
        router.bind("inproc://link")
        dealer.connect("inproc://link")
        yield router, dealer


async def test_a_flood_leaves_other_tasks_their_turns(sockets):
    router, dealer = sockets
    for _ in range(900):
        dealer.send_multipart([framing.MAGIC, framing.encode([wire.GetInfo()])])
    received, seen = [], []
    channel = Channel(router, wire.FromClient, lambda *letter: received.append(letter), None)
    while len(received) < 900:
        seen.append(len(received))
        await asyncio.sleep(0)
    channel.close()
    assert len(set(seen)) >= 5


async def test_a_peer_that_is_gone_or_does_not_read_is_reported_and_never_blocks(sockets):
    router, dealer = sockets
    dealer.send(b"hello")
    router.recv_multipart()
    unreachable = []
    channel = Channel(router, wire.FromClient, None, None, unreachable.append)
    for peer in (b"stranger", *[b"peer"] * 5000):
        channel.send(wire.Result(0), b"payload", peer)
        channel.flush()
    arrived = 0
    while dealer.poll(0):
        arrived += dealer.recv_multipart()[-1] == b"payload"
    channel.close()
    assert unreachable[0] == b"stranger"
    assert 0 < arrived == 5000 - unreachable.count(b"peer") < 5000


async def test_a_forwarding_channel_reads_large_headers_and_sends_a_large_payload_on_twice(sockets):
    router, dealer = sockets
    large = bytes(range(256)) * 1000
    pulse = wire.Pulse(1, 0, [*range(50_000)], Vitals())
    sent = [(wire.Finished(1, 1, []), large), (pulse, b""), (wire.Finished(1, 2, []), b"small")]
    letters, garbage = asyncio.Queue(), []
    channel = Channel(
        router,
        wire.FromWorker,
        lambda peer, *letter: letters.put_nowait(letter),
        lambda peer, error: garbage.append(error.code),
        forwards=True,
    )
    dealer.send_multipart([large] * 3)
    dealer.send_multipart([framing.MAGIC, framing.encode([pulse]), large])
    dealer.send_multipart(next(framing.pack(sent)))
    received = [await letters.get() for _ in sent]
    assert [(message, bytes(payload)) for message, payload in received] == sent
    assert garbage == ["malformed"] * 2
    for _ in range(2):
        channel.send(wire.Result(0), received[0][1], b"peer")
        channel.flush()
        assert dealer.recv_multipart()[-1] == large
    channel.close()
