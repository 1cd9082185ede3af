"""Tells a retry from a second sample, so that what an agent saw once is trained once."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec

from envserver.protocol.output import Message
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
        self._hashed: list[Message] = []
        self._hash = hashlib.sha256()

    @asynccontextmanager
    async def sending(
        self, chat: Chat, sample: Callable[[], Awaitable[Generation]], *, says_retry: bool
    ) -> AsyncIterator[Generation]:
        """Yields the reply to send. If the block raises, the next equal request gets that reply again."""
        attempts = self._attempts.setdefault(self._digest(chat), _Attempts())
        while says_retry and attempts.running and not attempts.aborted and not attempts.unsent:
            await asyncio.wait(attempts.running, return_when=asyncio.FIRST_COMPLETED)  # its hang-up is still to come
        generation = _earlier_reply(attempts, says_retry)
        ended = asyncio.get_running_loop().create_future()
        attempts.running.add(ended)
        try:
            generation = generation or await sample()
            generation.tokens = None  # the rollout's branch has them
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

    def _digest(self, chat: Chat) -> bytes:
        """Hash a request, going on from the last one's messages if it starts with them."""
        if chat.messages[: len(self._hashed)] != self._hashed:
            self._hashed, self._hash = [], hashlib.sha256()
        for message in chat.messages[len(self._hashed) :]:
            self._hash.update(msgspec.json.encode(message))
        self._hashed, whole = chat.messages, self._hash.copy()
        whole.update(msgspec.json.encode((chat.tools, chat.options)))
        return whole.digest()


def _earlier_reply(attempts: _Attempts, says_retry: bool) -> Generation | None:
    if attempts.unsent:
        return attempts.unsent.pop()
    if attempts.aborted:
        attempts.aborted -= 1
        return None
    return attempts.sent if says_retry else None
