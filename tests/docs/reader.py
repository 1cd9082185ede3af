"""Does with an example what a reader would."""

import contextlib
import re
import subprocess
from pathlib import Path

import envserver
from tests.support.server import Serve


def run(command):
    """What the command prints. It must succeed."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextlib.contextmanager
def running(command):
    """Yields the lines that a command with no end prints."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


def serving(command):
    """On a free port."""
    assert command[:2] == ["envserver", "serve"]
    return Serve(*command[2:])


def evaluate(command):
    """The summary's rows, by name."""
    return dict(re.findall(r"^(\S+(?: \S+)*)  +(.*)", run(command), re.M))


def execute(code, **given):
    """The names that a whole example or a fragment defines. The given ones stand for the reader's own code."""
    exec(code, given)
    return given


def complete(fragment, **given):
    """As `execute`, for an example that leaves out its imports."""
    return execute(fragment, **{name: getattr(envserver, name) for name in envserver.__all__}, **given)


def save(name, text):
    Path(name).write_text(text)
    return name


def add_up(body):
    return str(sum(map(int, re.findall(r"\d+", body["messages"][0]["content"] or ""))))
