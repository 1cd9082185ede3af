"""Names what the wire has gained since version 1 was released, so that neither side misreads the other."""

from collections.abc import Collection

from envserver.protocol.errors import RequestError

OFFERED: tuple[str, ...] = (
    "replay",
    "arrays",
    "code",
    "models",
    "overdue",
    "running",
)
"""What a server of this release can do. It lists them in `ServerInfo.features`."""

READ: tuple[str, ...] = ("agents",)
"""The kinds of result that a client of this release reads correctly. A taskset names its own in `TasksetInfo.needs`."""


def require(offered: Collection[str], feature: str, use: str) -> None:
    """Raises `RequestError` if the server lacks a feature. `use` names what the caller asked for."""
    if feature not in offered:
        raise RequestError("unsupported", f"{use} needs a newer server: this one lacks the feature {feature!r}")


def client_refusal(taskset: str, needs: Collection[str], reads: Collection[str]) -> RequestError | None:
    """Returns the error for a client that would misread this taskset's results."""
    for feature in needs:
        if feature not in reads:
            message = f"this client would misread the results of {taskset}, which use {feature!r}; upgrade the client"
            return RequestError("client_too_old", message)
    return None
