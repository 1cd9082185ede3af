"""Checks which `verifiers` this Python has, before anything imports it."""

import importlib
import sys
from importlib.metadata import PackageNotFoundError, version

from envserver.tasksets._published.hosting import Parent, Refusal

SERIES = "0.4."
"""Some of its functions are replaced, so each new series needs reading."""


def main(parent: Parent) -> None:
    try:
        installed = version("verifiers")
    except PackageNotFoundError:
        raise Refusal(f"{sys.executable} has no verifiers: pip install 'verifiers=={SERIES}*' there") from None
    if not installed.startswith(SERIES):
        hint = "; give 0.1.14 a Python of its own with --tasksets.NAME.python" if installed.startswith("0.1.") else ""
        raise Refusal(f"verifiers is {installed} in --taskset.venv, and must be {SERIES}x{hint}")
    importlib.import_module("envserver._verifiers.v0_4.host.main").serve(parent)
