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
_NAMESAKES_TIMEOUT = 5


class Witness:
    def __init__(self, pipe):  # type: (str) -> None
        self.pipe = pipe
        self.collected = set()  # type: set[str]
        self.ran = set()  # type: set[str]
        self.returned = set()  # type: set[str]  # the tests whose call raised nothing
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

    def pytest_runtest_makereport(self, item, call):  # type: (Any, Any) -> None
        if call.when == "call":
            (self.returned.discard if call.excinfo else self.returned.add)(item.nodeid)

    def pytest_runtest_logreport(self, report):  # type: (Any) -> None
        if self.verdict is not None:
            if report.when == "call":
                os.write(self.verdict, b"." if report.passed or report.skipped else b"F")
                os._exit(0)
            return
        if report.when == "call" or not report.passed:
            self.ran.add(report.nodeid)
        is_unearned = report.nodeid in self.collected and report.nodeid not in self.returned
        if report.when == "call" and report.passed and is_unearned:
            self.say("forced", report.nodeid)
        if report.failed or report.skipped:
            self.say("xfailed" if hasattr(report, "wasxfail") else report.outcome, report.nodeid)

    def pytest_sessionfinish(self, session):  # type: (Any) -> None
        for name in sorted(self.collected - self.ran):
            self.say("omitted", name)
        if self.collected and self.in_fork(self.run_planted_test, session, _PLANTED_TIMEOUT) != b"F":
            self.say("rigged")
        if self.returned:
            self.in_fork(self.run_namesakes, session, _NAMESAKES_TIMEOUT)
        self.say("finished", str(len(self.ran)))

    def in_fork(self, run, session, seconds):  # type: (Any, Any, int) -> bytes
        """Run planted tests where they reach neither the run's reports nor its exit status, and return the verdict."""
        import tempfile

        result, verdict = os.pipe()  # not its exit status, since a test may have changed how children are waited for
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                self.verdict = verdict
                nowhere, path = tempfile.mkstemp()  # not /dev/null, which pytest's capture cannot truncate
                os.unlink(path)  # noqa: PTH108
                for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
                    if number != verdict:
                        os.dup2(nowhere, number)
                run(session)
                os.write(verdict, b".")
            finally:
                os._exit(0)
        os.close(verdict)
        said = os.read(result, 1)
        os.close(result)
        return said

    def run_planted_test(self, session):  # type: (Any) -> None
        item = failing_test(session, "test_" + __name__, session.items[-1] if session.items else session)
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    def run_namesakes(self, session):  # type: (Any) -> None
        """Run a failing test under the name of each one that passed. It gets no report, which a hook might save."""
        hook = session.config.hook
        for real in sorted(session.items, key=lambda _: os.urandom(4)):  # the time may not reach them all
            if real.nodeid in self.returned:
                item = failing_test(session, real.name, real, real.nodeid)
                is_set_up = returns(hook.pytest_runtest_setup, item=item)
                if is_set_up and returns(hook.pytest_runtest_call, item=item):
                    self.say("forced", real.nodeid)
                returns(hook.pytest_runtest_teardown, item=item, nextitem=None)


def failing_test(session, name, beside, nodeid=""):  # type: (Any, str, Any, str) -> Any
    """Make a test that must fail, in the module of the test `beside`, and let the plugins change it as any other."""
    import unittest

    import pytest

    def test():  # type: () -> None
        unittest.TestCase("run").assertEqual(1, 2)

    test.__name__ = name.partition("[")[0]
    make = getattr(pytest.Function, "from_parent", pytest.Function)  # type: Any
    item = make(name=name, parent=beside.getparent(pytest.Module) or session, callobj=test)
    item._nodeid, item.fixturenames = nodeid or item.nodeid, []
    session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=[item])
    item.iter_markers = lambda name=None: iter(())  # its module may be marked to be skipped
    return item


def returns(hook, **arguments):  # type: (Any, Any) -> bool
    try:
        hook(**arguments)
    except BaseException:  # pytest's outcomes are not Exceptions
        return False
    return True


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
