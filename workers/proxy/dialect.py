"""What a dialect is: one API's request read as OpenAI chat, and a generation written in that API's words."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import msgspec

from envserver.workers.inference.calls import Generation
from envserver.workers.proxy.conversation import Chat, Refusal
from envserver.workers.proxy.history import History
from envserver.workers.proxy.memory import Memory

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Caller:
    """What a dialect may know of the rollout."""

    model: str
    memory: Memory
    history: History


class Exchange(ABC):
    """One request and its answer. A stream is `opening`, any `keep_alive`s, then `closing` or `broken`."""

    chat: Chat
    streamed: bool

    @abstractmethod
    def __init__(self, body: bytes, caller: Caller) -> None:
        """Raises Refusal."""

    @abstractmethod
    def reply(self, generation: Generation) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> bytes:
        """`prompt_tokens` is 0 when the stream opens before the engine has answered."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """A real event, because some agents' idle timers never see a comment."""

    @abstractmethod
    def closing(self, generation: Generation) -> bytes: ...

    @abstractmethod
    def broken(self, refusal: Refusal) -> bytes: ...

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """OpenAI's error body, unless overridden."""
        error = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
        return {"error": error}


def event(data: Json) -> bytes:
    """A server-sent event, named by its `type` if it has one."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()
