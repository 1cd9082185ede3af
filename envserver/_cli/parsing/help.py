"""The text of `--help`, made from the fields and their docstrings."""

import inspect
import shutil
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Literal, get_args

from envserver._cli.commands import COMMANDS, Command
from envserver._cli.parsing.fields import Flag, flags
from envserver.workers.serializable import to_serializable

_COLUMN = 36
_PLACEHOLDERS = {str: "TEXT", Path: "PATH", list: "A,B", tuple: "A,B", dict: "JSON", float: "NUMBER", int: "N"}


def command_help(name: str, command: Command) -> str:
    offered = [flag for flag in flags(command.settings) if flag.target.key[0] not in command.withheld]
    own = inspect.get_annotations(command.settings)
    # Single options come before sections, and the command's own before the inherited ones.
    offered.sort(key=lambda flag: (len(flag.target.key) > 1, flag.target.key[0] not in own))
    argument = ""
    if command.argument:
        required = command.settings.model_fields[command.argument].is_required()
        argument = f" {command.argument.upper()}" if required else f" [{command.argument.upper()}]"
    return "\n".join(
        [
            f"usage: envserver {name}{argument} [OPTIONS]\n\n{COMMANDS[name][1]}\n",
            describe_flags(offered, command.short),
            entry("--config FILE", "A TOML file of these options. ENVSERVER_* variables override it, and flags both."),
        ]
    )


def describe_flags(found: Iterable[Flag], short: Mapping[str, str]) -> str:
    letters: dict[tuple[str, ...], str] = {(field,): f"-{letter}, " for letter, field in short.items()}
    return "\n".join(
        entry(f"{letters.get(flag.target.key, '')}--{flag.name} {_placeholder(flag)}", _explain(flag)) for flag in found
    )


def entry(term: str, text: str) -> str:
    """Formats one row of a two-column list."""
    width = max(shutil.get_terminal_size((120, 24)).columns - _COLUMN, 30)
    head = f"  {term.rstrip()}"
    lines = [" " * _COLUMN + line for line in textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)]
    if lines and len(head) + 2 <= _COLUMN:
        head += lines.pop(0)[len(head) :]
    return "\n".join([head, *lines])


def _placeholder(flag: Flag) -> str:
    kinds = flag.target.kinds - {NoneType}
    if flag.target.is_section or flag.name.endswith(".NAME"):
        return "NAME"
    if kinds == {Literal} and all(isinstance(choice, str | int) for choice in get_args(flag.target.annotation)):
        return "|".join(map(str, get_args(flag.target.annotation)))
    return "" if kinds == {bool} else next((word for kind, word in _PLACEHOLDERS.items() if kind in kinds), "VALUE")


def _explain(flag: Flag) -> str:
    default = to_serializable(flag.default)
    if default is False or default in (None, "", [], {}):
        return flag.description
    shown = ",".join(map(str, default)) if isinstance(default, list) else "true" if default is True else default
    return f"{flag.description} [default: {shown}]"
