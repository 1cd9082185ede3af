"""The policy's version and pause, which the trainer sets and every worker obeys."""

from typing import Annotated

from msgspec import Meta, Struct

Version = Annotated[int, Meta(ge=0, lt=2**31)]
ModelName = Annotated[str, Meta(min_length=1, max_length=1024)]


class PolicyState(Struct, frozen=True, gc=False):
    revision: Annotated[int, Meta(ge=0, le=2**62)] = 0
    """Counts its sender's changes, so that a late or repeated message changes nothing."""
    version: Version = 0
    paused: bool = False
    salt: str = ""
    """Keeps different weights apart in the prefix cache. A run restarted from a checkpoint reuses version numbers."""


class Holder(Struct, frozen=True, gc=False):
    """A client that has paused, or set the version of, one model or else the whole server."""

    client: Annotated[str, Meta(max_length=16)]
    model: ModelName | None = None


def staleness_message(oldest: int, current: int, allowed: int | None) -> str | None:
    """Returns why tokens of version `oldest` are too stale, or None if they are not."""
    if allowed is None or current - oldest <= allowed:
        return None
    return f"it has tokens of policy version {oldest}, the policy is at {current}, and max_staleness is {allowed}"
