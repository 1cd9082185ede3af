"""Reads a command's settings: a TOML file, then ENVSERVER_* variables, then flags, each over the one before."""

import json
import re
import tomllib
import unicodedata
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from envserver._cli.commands import COMMANDS, Command, Key, load
from envserver._cli.parsing.fields import PluginOption, Target, closest, flags, resolve, spell
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options

Layer = dict[Key, Any]

_PREFIX = "ENVSERVER_"
_CONFIG = Target(("config",), str)
_FLAG = re.compile(r"-[-A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "1", "0")
# Kubernetes sets these in every pod that shares a namespace with a Service called envserver or envserver-*.
_SERVICE_LINK = re.compile(r"ENVSERVER_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=\w+://)")


def read_settings(command: Command, words: Sequence[str], environ: Mapping[str, str]) -> Options:
    from_flags = _read_flags(command, words)
    path = from_flags.pop(_CONFIG.key, None) or environ.get(f"{_PREFIX}CONFIG")
    from_file = _read_file(command, Path(path).expanduser()) if path else {}
    from_variables = _read_variables(command, environ, [*from_file, *from_flags])
    given = [*from_file.items(), *from_variables.items(), *from_flags.items()]
    keys = {key for key, _ in given}
    values: dict[str, Any] = {}
    for key, value in given:
        reason = command.why_unused(key, keys)
        if reason and key in from_flags:
            raise ConfigError(f"{_flag(key)} {reason}")
        if not reason and key[0] not in command.withheld:
            _put(values, key, value)
    for name, field in command.settings.model_fields.items():
        if field.is_required() and name not in values:
            missing = f"the {name.upper()} argument" if name == command.argument else _flag((name,))
            raise ConfigError(f"{missing} is missing; see --help")
    return command.settings.parse(values)


def _read_flags(command: Command, words: Sequence[str]) -> Layer:
    layer: Layer = {}
    rest = deque(words)
    arguments = [command.argument] if command.argument else []
    while rest:
        word = rest.popleft()
        if _FLAG.fullmatch(word):
            name, equals, text = word.partition("=")
            if not name.startswith("--") and name[1] in command.short and name[2:].lstrip("-").isdigit():
                name, equals, text = name[:2], "=", name[2:]  # as in -n5
            target = _find_flag(command, name)
            text = text if equals else _take_value(name, target, rest)
        elif arguments:
            target, text = _find_flag(command, f"--{arguments.pop()}"), word
        else:
            raise ConfigError(f"unexpected argument {word!r}; see --help")
        for key, value in _from_text(command, target, text, _flag(target.key)):
            if layer.setdefault(key, value) != value:
                raise ConfigError(f"{_flag(key)} is given twice, as {layer[key]!r} and {value!r}{_hint(target)}")
    return layer


def _find_flag(command: Command, name: str) -> Target:
    if name == "--config":
        return _CONFIG
    dotted = name[2:] if name.startswith("--") else command.short.get(name[1:], "")
    target = resolve(command.settings, dotted.split("."))
    if target and not target.is_section and target.key[0] not in command.withheld:
        return target
    near = closest(spell([name.lstrip("-")]).lower(), ["config", *_names(command)])
    raise ConfigError(f"unknown option {name}; " + (f"did you mean --{near}?" if near else "see --help"))


def _take_value(name: str, target: Target, rest: deque[str]) -> str:
    if target.kinds - {NoneType} == {bool}:
        return rest.popleft() if rest and rest[0].lower() in _TRUTHS else "true"
    if rest and not _FLAG.fullmatch(rest[0]):
        return rest.popleft()
    if target.annotation is PluginOption:
        return "true"
    raise ConfigError(f"{name} needs a value")


def _hint(target: Target) -> str:
    if target.key == ("taskset", "name"):
        return "; to serve several tasksets, give each a name with --tasksets.NAME"
    return "; give a list as a,b" if target.kinds & {list, tuple} else ""


def _odd_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at a TOML error's place, if it is one that pasting brings in, such as a no-break space."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f"; the character there is {unicodedata.name(found, ascii(found))}"


def _read_file(command: Command, path: Path) -> Layer:
    try:
        table = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_odd_character(text, error)}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    layer: Layer = {}
    for key, value in _flatten(command, (), table, str(path)):
        if layer.setdefault(key, value) != value:
            raise ConfigError(f"{path}: {spell(key)} is given twice")
    return layer


def _flatten(command: Command, parts: Key, value: Any, source: str) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict) and (value or not parts):
        for name, inner in value.items():
            yield from _flatten(command, (*parts, name), inner, source)
        return
    target = resolve(command.settings, parts)
    if target is None or (target.is_section and value != {}):
        near = closest(spell(parts).lower(), _names(command))
        raise ConfigError(f"{source}: unknown option {spell(parts)}" + (f"; did you mean {near}?" if near else ""))
    yield target.key[: len(parts)] if value == {} else target.key, value


def _read_variables(command: Command, environ: Mapping[str, str], others: Collection[Key]) -> Layer:
    # A variable's name cannot spell every label, so it takes the spelling that the file or a flag gave.
    labels = {_fold(key[1]): key[1] for key in others if key[0] == "tasksets" and key[1:]}
    layer: Layer = {}
    for variable, text in sorted(environ.items()):
        name = variable.removeprefix(_PREFIX)
        if name in (variable, "CONFIG") or not text or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        parts = [part.lower() if part.isupper() else part for part in name.split("__")]
        if parts[0] == "tasksets" and parts[1:]:
            parts[1] = labels.get(_fold(parts[1]), parts[1])
        if target := _option(command, parts):
            layer.update(_from_text(command, target, text, variable))
        elif not any(_option(load(other), parts) for other in COMMANDS):
            near = closest(spell(parts), ["config", *(flag for other in COMMANDS for flag in _names(load(other)))])
            advice = f"did you mean {_PREFIX}{_fold(near).replace('.', '__').upper()}?" if near else "unset it"
            raise ConfigError(f"{variable} is not an option of any command; {advice}")
    return layer


def _option(command: Command, parts: Sequence[str]) -> Target | None:
    target = resolve(command.settings, parts)
    return target if target and not target.is_section else None


def _from_text(command: Command, target: Target, text: str, source: str) -> Iterator[tuple[Key, Any]]:
    """Reads what `Options` cannot tell from text alone: null, a mapping to merge, and a value of no stated type."""
    if NoneType in target.kinds and str not in target.kinds and text.lower() in ("none", "null"):
        yield target.key, None
    elif dict in target.kinds or target.annotation is Any:
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        if dict in target.kinds and not isinstance(value, dict):
            raise ConfigError(f"{source} takes a JSON object; set one entry with {_flag(target.key)}.NAME VALUE")
        yield from _flatten(command, target.key, value, source)
    else:
        yield target.key, text


def _put(values: dict[str, Any], key: Key, value: Any) -> None:
    for part in key[:-1]:
        if not isinstance(values.get(part), dict):
            values[part] = {}
        values = values[part]
    if value != {} or key[-1] not in values:
        values[key[-1]] = value


def _names(command: Command) -> list[str]:
    return [flag.name for flag in flags(command.settings) if flag.target.key[0] not in command.withheld]


def _flag(key: Key) -> str:
    return "--" + spell(key[:-1] if key[1:] and key[-1] == "name" else key)


def _fold(name: str) -> str:
    return name.lower().replace("-", "_")
