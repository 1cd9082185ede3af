"""A pytest plugin that reports how a run really went, down a pipe from which nothing can be taken back.

It is sent to the sandbox as text, and must load in any Python and pytest that a task's image may have. So it has type
comments in place of annotations, and no f-strings.
"""

import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

PIPE = "ENVSERVER_WITNESS"

_PLANTED_TIMEOUT = 120


class Witness:
    def __init__(self, pipe):  # type: (str) -> None
        self.pipe = pipe
        self.collected = set()  # type: set[str]
        self.ran = set()  # type: set[str]
        self.verdict = None  # type: Any  # in the fork, where to say how the planted test ended

    def say(self, *words):  # type: (str) -> None
        pipe = os.open(self.pipe, os.O_WRONLY)  # not kept open, since a test's daemon would inherit it
        os.write(pipe, (" ".join(words).replace("\n", " ")[:1000] + "\n").encode("utf-8", "replace"))
        os.close(pipe)

    def pytest_itemcollected(self, item):  # type: (Any) -> None
        self.collected.add(item.nodeid)

    def pytest_collectreport(self, report):  # type: (Any) -> None
        if not report.passed:
            self.say(report.outcome, report.nodeid)

    def pytest_runtest_logreport(self, report):  # type: (Any) -> None
        if self.verdict is not None:
            if report.when == "call":
                os.write(self.verdict, b"." if report.passed or report.skipped else b"F")
                os._exit(0)
            return
        if report.when == "call" or not report.passed:
            self.ran.add(report.nodeid)
        if report.failed or report.skipped:
            self.say("xfailed" if hasattr(report, "wasxfail") else report.outcome, report.nodeid)

    def pytest_sessionfinish(self, session):  # type: (Any) -> None
        for name in sorted(self.collected - self.ran):
            self.say("omitted", name)
        if self.collected and not self.planted_test_fails(session):
            self.say("rigged")
        self.say("finished", str(len(self.ran)))

    def planted_test_fails(self, session):  # type: (Any) -> bool
        """Run a test that must fail, in a fork, so that it reaches neither the run's reports nor its exit status."""
        result, verdict = os.pipe()  # not its exit status, since a test may have changed how children are waited for
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_PLANTED_TIMEOUT)
                self.verdict = verdict
                self.run_planted_test(session)
            finally:
                os._exit(0)
        os.close(verdict)
        said = os.read(result, 1)
        os.close(result)
        return said == b"F"

    def run_planted_test(self, session):  # type: (Any) -> None
        import tempfile
        import unittest

        import pytest

        def test():  # type: () -> None
            unittest.TestCase("run").assertEqual(1, 2)

        nowhere, path = tempfile.mkstemp()  # not /dev/null, which pytest's capture cannot truncate
        os.unlink(path)  # noqa: PTH108
        for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if number != self.verdict:
                os.dup2(nowhere, number)
        parent = session.items[-1].getparent(pytest.Module) if session.items else None
        make = getattr(pytest.Function, "from_parent", pytest.Function)  # type: Any
        item = make(name="test_" + __name__, parent=parent or session, callobj=test)
        item.fixturenames = []
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=[item])
        item.iter_markers = lambda name=None: iter(())  # its module may be marked to be skipped
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=None)


def pytest_configure(config):  # type: (Any) -> None
    """Watch the outermost run alone, and leave Python's path as the tests expect it."""
    pipe, folder = os.environ.pop(PIPE, ""), os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [path for path in sys.path if path != folder]
    others = [path for path in os.environ.pop("PYTHONPATH", folder).split(":") if path != folder]
    if others:
        os.environ["PYTHONPATH"] = ":".join(others)
    if pipe and os.access(pipe, os.W_OK):
        witness = Witness(pipe)
        witness.say("started")
        config.pluginmanager.register(witness)
