"""Tells a retry from a second sample, so that what an agent saw once is trained once."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import msgspec

from envserver.workers.inference.calls import Generation
from envserver.workers.proxy.conversation import Chat


@dataclass(slots=True)
class _Attempts:
    """What became of the calls that asked one same thing."""

    running: set[asyncio.Future[None]] = field(default_factory=set)
    aborted: int = 0
    """Ended with nothing recorded, and not yet asked again."""
    unsent: list[Generation] = field(default_factory=list)
    sent: Generation | None = None


class RetriedCalls:
    def __init__(self) -> None:
        self._attempts: dict[bytes, _Attempts] = {}

    @asynccontextmanager
    async def sending(
        self, chat: Chat, sample: Callable[[], Awaitable[Generation]], *, says_retry: bool
    ) -> AsyncIterator[Generation]:
        """Yields the reply to send. If the block raises, the next equal request gets that reply again."""
        attempts = self._attempts.setdefault(hashlib.sha256(msgspec.json.encode(chat)).digest(), _Attempts())
        while says_retry and attempts.running and not attempts.aborted and not attempts.unsent:
            await asyncio.wait(attempts.running, return_when=asyncio.FIRST_COMPLETED)  # its hang-up is still to come
        generation = _earlier_reply(attempts, says_retry)
        ended = asyncio.get_running_loop().create_future()
        attempts.running.add(ended)
        try:
            generation = generation or replace(await sample(), tokens=None)
            yield generation
            attempts.sent = generation
        except BaseException:
            if generation:
                attempts.unsent.append(generation)
            else:
                attempts.aborted += 1
            raise
        finally:
            attempts.running.remove(ended)
            ended.set_result(None)


def _earlier_reply(attempts: _Attempts, says_retry: bool) -> Generation | None:
    if attempts.unsent:
        return attempts.unsent.pop()
    if attempts.aborted:
        attempts.aborted -= 1
        return None
    return attempts.sent if says_retry else None
