"""The table of commands. Each is a module beside this one that defines `COMMAND`, imported only when it is used."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envserver.workers.options import Options

COMMANDS = {
    # name: (module, summary)
    "serve": ("serve", "Serve scored rollouts to trainers."),
    "worker": ("worker", "Run workers for a server on another host."),
    "eval": ("evaluate", "Run a taskset's rollouts and sum up their rewards."),
    "view": ("view", "Read a saved run in a browser."),
    "export": ("export", "Write a saved run's chosen rollouts as chat data, for supervised training."),
    "rescore": ("rescore", "Score a saved run again with today's reward code, and print what changed."),
    "check": ("check", "Tell whether an inference server is fit to train on, and compare a saved run's logprobs."),
    "check-runtime": ("check_runtime", "Run the conformance suite on a runtime, in real sandboxes."),
    "validate": ("validate", "Check, with no model, that gold answers score full marks and empty ones do not."),
    "status": ("status", "Show what a running server is doing, and what holds it back."),
    "ps": ("ps", "List the running rollouts and what each waits for, or show one's conversation so far."),
    "list": ("listing", "List the installed tasksets, harnesses and runtimes, or the options of one."),
    "model": ("model", "Serve the embedded model alone, on the CPU, behind vLLM's API."),
    "init": ("init", "Write a small installable package with a new taskset in it."),
    "gateway": ("gateway", "Put a server behind the wire of verifiers 0.4.0, which prime-rl speaks."),
    "keys": ("keys", "Make the keys that encrypt a server's sockets and admit its peers."),
    "gc": ("gc", "Remove sandboxes whose owner has died."),
}

Key = tuple[str, ...]
"""The way to one option: `--timeout.rollout` is `("timeout", "rollout")`."""


@dataclass(frozen=True)
class Command:
    settings: type[Options]
    run: Callable[[Any], int | None]
    """Takes the settings, and may return an exit status."""
    argument: str | None = None
    """The field that a word with no flag sets."""
    short: Mapping[str, str] = field(default_factory=dict)
    """Fields by their one-letter flag."""
    withheld: Collection[str] = ()
    """Inherited fields that this command does not offer. A file shared with another command may still hold them."""
    why_unused: Callable[[Key, Collection[Key]], str | None] = lambda key, given: None
    """Why an option can have no effect beside the others. Its flag is then refused, and its other sources ignored."""


def load(name: str) -> Command:
    command: Command = importlib.import_module(f"envserver._cli.commands.{COMMANDS[name][0]}").COMMAND
    return command
