"""A small model on CPU behind vLLM's API, for people with no GPU and no key. It runs as a process of its own."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from envserver.workers.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@asynccontextmanager
async def embedded_model(model: str = DEFAULT_MODEL) -> AsyncIterator[str]:
    """Serves `model`, a hub id or a folder, and yields its base URL."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, model),
        stdin=asyncio.subprocess.PIPE,  # closes when we die, however we die, and the model then exits
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # rollouts that drain after a Ctrl-C still need the model
    )
    try:
        assert process.stdout is not None
        line = (await process.stdout.readline()).decode().strip()
        if not line:
            raise ConfigError(f"the embedded model exited with status {await process.wait()} while it was starting")
        if not line.startswith("http://"):
            raise ConfigError(f"the embedded model cannot start: {line}")
        yield line
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
