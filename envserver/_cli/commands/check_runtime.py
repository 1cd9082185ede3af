"""`envserver check-runtime`."""

import asyncio
import traceback

from pydantic import Field, PositiveFloat

from envserver._checks import runtime as suite
from envserver._cli.commands import Command
from envserver._cli.terminal import one_line
from envserver.workers.config import Choice
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool


class CheckRuntimeSettings(Options):
    runtime: Choice = Field(default_factory=Choice)
    """The runtime, with its --runtime.* options. Its image needs bash and python3."""
    only: str = ""
    """Try only the rules that have these words in their names."""
    rule_timeout: PositiveFloat = 900.0
    """Seconds that one rule may take, with the start of its sandboxes."""


def _run(settings: CheckRuntimeSettings) -> int:
    if not settings.runtime.name:
        raise ConfigError("name a runtime, as in --runtime docker or --runtime my_runtime.py")
    names = [name for name in suite.RULES if settings.only.lower().replace("_", " ") in name]
    if not names:
        raise ConfigError(f"no rule has {settings.only!r} in its name")
    options = settings.runtime.options | {"output_limit": suite.OUTPUT_LIMIT}
    pool = RuntimePool(settings.runtime.name, options, RetryPolicy(max_retries=0))
    pool.check(Sandbox())
    held = asyncio.run(_try_rules(names, pool, settings.rule_timeout))
    print(f"\n{held} of {len(names)} rules hold")
    return int(held < len(names))


async def _try_rules(names: list[str], pool: RuntimePool, timeout: float) -> int:
    held = 0
    try:
        for name in names:
            try:
                async with asyncio.timeout(timeout):
                    await suite.try_rule(name, pool)
            except Exception as error:
                print(f"FAIL  {name}\n{_explained(error)}", flush=True)
            else:
                held += 1
                print(f"ok    {name}", flush=True)
    finally:
        await pool.close()
    return held


def _explained(error: Exception) -> str:
    """Return the rule's step that failed, where the error was raised if that is elsewhere, and the error."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if frame.name.replace("_", " ") in suite.RULES]
    if not isinstance(error, suite.Breach):
        lines.append(f"raised at {frames[-1].filename}:{frames[-1].lineno}")
    return "\n".join(f"      {one_line(str(line))}" for line in (*lines, f"{type(error).__name__}: {error}"))


COMMAND = Command(CheckRuntimeSettings, _run)
