"""The base of every typed configuration."""

import difflib
import json
from collections.abc import Iterable
from types import UnionType
from typing import Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from envserver.workers.errors import ConfigError


def nearest(name: str, known: Iterable[str]) -> str:
    """Suggest the known name that is closest to a misspelt one, or else list them all, for an error message."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {', '.join(names)}" if names else "there are none"


def describe(error: ValidationError, section: str = "") -> str:
    """Put pydantic's report on one line, with each field named as its flag is."""
    problems = []
    for problem in error.errors():
        path = ".".join(str(part) for part in (section, *problem["loc"]) if part != "").replace("_", "-")
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{path}: {message}" if path else message)
    return "; ".join(problems)


def _from_text(annotation: Any, text: str) -> Any:
    """Flags and variables give text alone: a list is `a,b` or JSON, and a mapping is JSON."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = {get_origin(member) or member for member in members}
    if str in kinds or kinds.isdisjoint((list, tuple, set, frozenset, dict)):
        return text
    if text.lstrip().startswith(("[", "{")):
        return json.loads(text)
    return [item.strip() for item in text.split(",") if item.strip()]


class Options(BaseModel):
    """Typed settings. A field's docstring is its help text, and an unknown name is refused with the nearest one."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _match_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {str(name).replace("-", "_"): value for name, value in given.items()}
        if cls.model_config["extra"] == "forbid":
            for name in values.keys() - cls.model_fields.keys():
                flag, flags = name.replace("_", "-"), (field.replace("_", "-") for field in cls.model_fields)
                raise ValueError(f"unknown option {flag!r}; {nearest(flag, flags)}")
        for name, value in values.items():
            if isinstance(value, str) and name in cls.model_fields:
                values[name] = _from_text(cls.model_fields[name].annotation, value)
        return values

    @classmethod
    def parse(cls, values: dict[str, Any], section: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(describe(error, section)) from None
