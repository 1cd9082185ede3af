"""Finds the field of a settings class that a dotted name means."""

import difflib
import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from envserver._cli.commands import Key
from envserver.workers.config import Choice


class PluginOption:
    """The type of a plugin's own option, which is not known until the plugin is loaded."""


@dataclass(frozen=True)
class Target:
    key: Key
    annotation: Any

    @property
    def kinds(self) -> set[Any]:
        return {get_origin(member) or member for member in _members(self.annotation)}

    @property
    def is_section(self) -> bool:
        return _section(self.annotation) is not None


@dataclass(frozen=True)
class Flag:
    name: str
    """Dotted and dashed, with no leading dashes."""
    target: Target
    description: str
    default: Any


def resolve(settings: type[BaseModel], parts: Sequence[str]) -> Target | None:
    """Returns the field that a dotted name means, or None.

    A plugin's section stands for its `name`. Field names take dashes or underscores; labels keep their spelling.
    """
    key: list[str] = []
    annotation: Any = settings
    for part in parts:
        if section := _section(annotation):
            part = part.replace("-", "_")
            if part not in section.model_fields and not issubclass(section, Choice):
                return None
            annotation = section.model_fields[part].annotation if part in section.model_fields else PluginOption
        elif annotation not in (PluginOption, Any) and (annotation := _mapped(annotation)) is None:
            return None
        key.append(part)
    if not all(key):
        return None
    return Target((*key, "name"), str) if _is_choice(annotation) else Target(tuple(key), annotation)


def flags(settings: type[BaseModel], prefix: Key = ()) -> Iterator[Flag]:
    for name, field in settings.model_fields.items():
        key, default = (*prefix, name), None if field.is_required() else field.get_default(call_default_factory=True)
        section = _section(field.annotation)
        if section and not issubclass(section, Choice):
            yield from flags(section, key)
            continue
        dotted = spell(key) + (".NAME" if _is_choice(_mapped(field.annotation)) else "")
        target = Target(key, field.annotation)
        yield Flag(dotted, target, field.description or "", default.name if isinstance(default, Choice) else default)


def closest(name: str, known: Collection[str]) -> str | None:
    """Returns the known flag most like `name`, even without its section: `max-turns` finds `limits.max-turns`."""

    def likeness(candidate: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, name, candidate).ratio()
        last = difflib.SequenceMatcher(None, name, candidate.rpartition(".")[2]).ratio()
        return max(whole, last * 0.95, 0.9 * candidate.startswith(f"{name}.")), whole

    best = max(known, key=likeness, default=None)
    return best if best and likeness(best)[0] >= 0.6 else None


def spell(parts: Sequence[str]) -> str:
    return ".".join(parts).replace("_", "-")


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _members(argument)]
    return [annotation]


def _section(annotation: Any) -> type[BaseModel] | None:
    classes = (member for member in _members(annotation) if inspect.isclass(member) and not get_origin(member))
    return next((cls for cls in classes if issubclass(cls, BaseModel)), None)


def _mapped(annotation: Any) -> Any:
    """Returns the type of a mapping's values."""
    return next((get_args(member)[1] for member in _members(annotation) if get_origin(member) is dict), None)


def _is_choice(annotation: Any) -> bool:
    section = _section(annotation)
    return section is not None and issubclass(section, Choice)
