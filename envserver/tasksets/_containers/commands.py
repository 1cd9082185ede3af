"""Runs the commands that set up and grade a container task."""

from collections.abc import Mapping, Sequence

from envserver import Runtime

_TIMEOUT = 300.0
"""Seconds for a command that only moves files."""


class CommandFailed(Exception):
    """Raised when a set-up or grading command fails.

    It is the task's fault in a sandbox that the agent's work has not reached, and scores 0 after.
    """


async def must_run(
    runtime: Runtime,
    what: str,
    script: str,
    arguments: Sequence[str] = (),
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    timeout: float = _TIMEOUT,
) -> str:
    """Run a bash script, and return its output. Raise CommandFailed if it fails or times out."""
    result = await runtime.run(["bash", "-c", script, "bash", *arguments], stdin=stdin, env=env, timeout=timeout)
    if result.timed_out:
        raise CommandFailed(f"{what} did not finish in {timeout:g} s")
    if result.exit_code:
        raise CommandFailed(f"{what} exited with code {result.exit_code}: {(result.stdout + result.stderr)[-300:]}")
    return result.stdout


async def read_if_there(runtime: Runtime, path: str, limit: int) -> bytes | None:
    try:
        return await runtime.read(path, limit)
    except FileNotFoundError:
        return None
