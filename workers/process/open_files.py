"""Raises a process's limit on open files, and says when it is too low for a worker's rollouts."""

import contextlib
import resource

import structlog

log = structlog.get_logger()

_WANTED = 2**16
_BASE = 64
_PER_ROLLOUT, _PER_SANDBOXED_ROLLOUT = 2, 8


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def most_rollouts() -> int:
    """Return how many rollouts the limit has room for, even if each has a sandbox."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return ((_WANTED if limit < 0 else limit) - _BASE) // _PER_SANDBOXED_ROLLOUT


def warn_if_too_low(concurrency: int, has_sandboxes: bool) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = _BASE + concurrency * (_PER_SANDBOXED_ROLLOUT if has_sandboxes else _PER_ROLLOUT)
    if 0 <= limit < needed:
        log.warning(
            "the limit on open files is too low; raise `ulimit -Hn`, or lower --worker.concurrency",
            limit=limit,
            needed=needed,
        )
