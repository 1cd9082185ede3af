"""Runs async work from a runtime's `check`, which is a plain function."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run_blocking(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end on an event loop of its own, since the caller's thread may already run one."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, work).result()
