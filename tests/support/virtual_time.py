"""An event loop whose time jumps to the next timer, so that a test can live through minutes at once."""

import asyncio
import selectors
import time
from unittest import mock


class _JumpingSelector(selectors.DefaultSelector):
    now = 1024.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


def run_in_virtual_time(main):
    """Runs `main()`, which must do no I/O, with `time.monotonic` following the loop's time."""
    selector = _JumpingSelector()
    with (
        mock.patch.object(time, "monotonic", lambda: selector.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(main())
