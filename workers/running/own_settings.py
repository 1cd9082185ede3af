"""The server's settings that one taskset may have its own values of, as in `--tasksets.NAME.limits.max-turns`.

They stand among the taskset's options, and an option that the taskset defines keeps its name. So only a process that
has imported the taskset can tell them apart.
"""

from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from envserver.workers.config import Limits, Retries, RolloutConfig, TasksetChoice, Timeouts
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options

_SECTION = "serving"
"""Holds the same settings, for a taskset whose own option hides one."""
_INHERITED = {"timeout", "limits", "retries", "floor_reward"}


class OwnSettings(Options):
    timeout: Timeouts = Field(default_factory=Timeouts)
    limits: Limits = Field(default_factory=Limits)
    retries: Retries = Field(default_factory=Retries)
    floor_reward: FiniteFloat | None = None
    concurrency: PositiveInt | None = None
    python: str | None = None


def split_options(
    choice: TasksetChoice, options: type[BaseModel], config: RolloutConfig
) -> tuple[OwnSettings, dict[str, Any]]:
    """Return a taskset's settings, which are the server's but for those given, and the options that are its own."""
    ours = set() if options.model_config.get("extra") == "allow" else {*OwnSettings.model_fields, _SECTION}
    ours -= options.model_fields.keys()
    given = {name: value for name, value in choice.options.items() if name in ours}
    section = given.pop(_SECTION, {})
    if not isinstance(section, dict):
        raise ConfigError(f"{_SECTION} is a section, as in {_SECTION}.limits.max-turns")
    given = _merged(_merged({}, given), section)
    for name in ("timeout", "retries"):
        if isinstance(given.get(name), dict) and "model" in given[name]:
            raise ConfigError(f"{name}.model is for the whole server, since all tasksets share the inference server")
    # What was left unset stays so: the default timeout.rollout does not cap a task's own.
    inherited = config.model_dump(include=_INHERITED, exclude_unset=True)
    rest = {name: value for name, value in choice.options.items() if name not in ours}
    return OwnSettings.parse(_merged(inherited, given)), rest


def named_python(choice: TasksetChoice) -> str | None:
    """Return what may be a taskset's Python. It may also be an option of the taskset's own."""
    section = choice.options.get(_SECTION)
    python = section.get("python") if isinstance(section, dict) else None
    python = python or choice.options.get("python")
    return python if python and isinstance(python, str) else None


def _merged(base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in given.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            merged[name] = _merged(merged[name] if isinstance(merged.get(name), dict) else {}, value)
        else:
            merged[name] = None if isinstance(value, str) and value.lower() in ("none", "null") else value
    return merged
