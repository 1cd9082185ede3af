"""`envserver check` tells an engine that can be trained on from one that cannot."""

import subprocess
import sys

import pytest


def check(engine, *words):
    command = [sys.executable, "-m", "envserver", "check", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout


@pytest.mark.needs("weights")
def test_a_healthy_engine_is_fit(engine, client):
    status, printed = check(engine, *engine.flags(client))
    assert (status, printed.splitlines()[-1]) == (0, "fit to train on")
    assert ("raw:" if engine.name == "embedded" else "processed:") in printed


@pytest.mark.needs("no-ids")
def test_an_engine_without_ids_is_unfit(engine):
    status, printed = check(engine, "--inference-url", engine.url)
    assert (status, printed.splitlines()[-1]) == (1, "not fit to train on")
