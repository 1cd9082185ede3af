"""The thread that owns a client's socket, so that heartbeats go on while the trainer is busy."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from envserver.protocol import messages as wire
from envserver.protocol.dialer import Dialer
from envserver.protocol.errors import EnvServerError, ServerUnavailable
from envserver.protocol.keys import KeyFile
from envserver.protocol.ledger import Ledger

_TICK = 0.1
_ACK_WAIT = 0.005
"""Seconds that acknowledgements wait for the next requests, to share their envelope."""
_CLOSE_LINGER = 1.0
"""Seconds that the last cancellations get to leave."""


class Connection:
    def __init__(self, address: str, key: KeyFile | None, connect_timeout: float, reconnect_timeout: float) -> None:
        self.ledger = Ledger()
        self._address = address
        self._connect_timeout = connect_timeout
        self._reconnect_timeout = reconnect_timeout
        self._fatal: EnvServerError | None = None
        self._flush_due = False
        self._pid = os.getpid()
        self._closed = False
        self._closing = threading.RLock()  # re-entrant: a collected iterator may post from anywhere
        self._loop = asyncio.SelectorEventLoop()
        started: Future[None] = Future()
        self._loop.call_soon(self._dial, key, started)
        self._thread = threading.Thread(target=self._run, name="envserver-client", daemon=True)
        self._thread.start()
        started.result()

    def post(self, action: Callable[[Ledger], None]) -> None:
        """Has the thread apply `action`. Safe from any thread."""
        if os.getpid() != self._pid:
            raise EnvServerError("a client does not survive a fork; make one in each process")
        with self._closing:
            if self._closed:
                raise EnvServerError("the client is closed")
            self._loop.call_soon_threadsafe(self._apply, action)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._loop.call_soon_threadsafe(self._disconnect)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _dial(self, key: KeyFile | None, started: Future[None]) -> None:
        try:
            self._dialer = Dialer[wire.ToClient](
                self._address, key, wire.ToClient, self._receive, self._ping, self._fail
            )
        except Exception as error:
            self._loop.stop()
            started.set_exception(error)
        else:
            self._loop.call_later(_TICK, self._tick, time.monotonic())
            started.set_result(None)

    def _apply(self, action: Callable[[Ledger], None]) -> None:
        action(self.ledger)
        if self._fatal:
            self.ledger.abandon(self._fatal)
        self._flush()

    def _receive(self, message: wire.ToClient, payload: bytes) -> None:
        self.ledger.receive(message, payload)
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_later(_ACK_WAIT, self._acknowledge)

    def _ping(self) -> None:
        self._apply(Ledger.ping)

    def _fail(self, error: EnvServerError) -> None:
        self._fatal = error
        self.ledger.abandon(error)

    def _tick(self, previous: float) -> None:
        now, ledger = time.monotonic(), self.ledger
        self._loop.call_later(_TICK, self._tick, now)
        ledger.tick(now - previous)
        timeout = self._reconnect_timeout if ledger.has_heard else self._connect_timeout
        if ledger.stalled_for > timeout + (wire.HEARTBEAT if ledger.has_heard else 0):
            answers = ledger.has_heard and not ledger.capacity and ledger.silent_for < 2 * wire.HEARTBEAT
            no_worker = ServerUnavailable(f"the server at {self._address} has had no worker for {timeout:g} s")
            ledger.abandon(no_worker if answers else self._dialer.explain_silence(timeout))
        self._flush()

    def _acknowledge(self) -> None:
        self._flush_due = False
        self._flush()

    def _flush(self) -> None:
        for message, payload in self.ledger.take_outbox():
            self._dialer.send(message, payload)

    def _disconnect(self) -> None:
        self.ledger.leave(EnvServerError("the client is closed"))
        self._flush()
        self._dialer.close(_CLOSE_LINGER if self.ledger.silent_for < 2 * wire.HEARTBEAT else 0)
        self._loop.stop()
