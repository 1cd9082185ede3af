"""`envserver list`."""

import inspect
import sys
from pathlib import Path
from typing import Any

from envserver._cli.commands import Command
from envserver._cli.parsing.fields import flags
from envserver._cli.parsing.help import describe_flags, entry
from envserver._cli.terminal import one_line
from envserver.workers import plugins
from envserver.workers.authoring.taskset import Taskset, TasksetConfig
from envserver.workers.errors import ConfigError
from envserver.workers.harnesses.base import Harness, HarnessConfig
from envserver.workers.options import Options, nearest
from envserver.workers.runtimes.base import Runtime, RuntimeConfig

_KINDS: dict[plugins.Kind, tuple[str, type[Any], type[Options]]] = {
    "taskset": ("Tasksets", Taskset, TasksetConfig),
    "harness": ("Harnesses", Harness, HarnessConfig),
    "runtime": ("Runtimes", Runtime, RuntimeConfig),
}
_NEVER_RUN_ON_REAL_DATA = (
    *("aime24", "deepwiki", "livecodebench", "r2e-gym", "scale-swe", "swe-lego", "terminal-bench-2"),
    *("wiki-search", "wikispeedia"),
)
"""Built-in tasksets that are tested only on data written in their format. docs/status.md has the details."""
_RUN_ON = {
    "code": "HumanEval",
    "gsm8k": "its test split",
    "math": "300 problems of MATH-500",
    "gym": "GEM's games",
    "nemo-gym": "NeMo Gym's servers and example rows",
    "openenv": "OpenEnv's examples",
    "verifiers": "the examples of verifiers 0.4",
}
"""The real data that built-in tasksets have met."""


class ListSettings(Options):
    plugin: str | None = None
    """Show the options of this taskset, harness or runtime: an installed name, a module or a .py file."""


def _run(settings: ListSettings) -> None:
    if settings.plugin:
        sys.path.append(str(Path.cwd()))  # it may be a module there
        print("\n\n".join(_details(kind, settings.plugin) for kind in _kinds_of(settings.plugin)))
        return
    for kind, (heading, _, _) in _KINDS.items():
        print(heading, *(entry(name, _summary(kind, name)) for name in sorted(plugins.installed(kind))), "", sep="\n")
    print("`envserver list NAME` shows the options of one.")


def _find(kind: plugins.Kind, name: str) -> type[Any]:
    try:
        return plugins.find(kind, name, _KINDS[kind][1])
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{name} failed to load: {type(error).__name__}: {error}") from None


def _kinds_of(name: str) -> list[plugins.Kind]:
    if kinds := [kind for kind in _KINDS if name in plugins.installed(kind)]:
        return kinds
    failures = []
    for kind in _KINDS:
        try:
            cls = _find(kind, name)
        except ConfigError as error:
            failures.append(error)
        else:
            if not cls.__module__.startswith("envserver.") or name.startswith("envserver."):  # not merely imported
                kinds.append(kind)
    if kinds:
        return kinds
    if failures and not str(failures[0]).startswith("unknown "):
        raise failures[0]
    known = [other for kind in _KINDS for other in plugins.installed(kind)]
    raise ConfigError(f"no taskset, harness or runtime is called {name!r}; {nearest(name, known)}")


def _description(kind: plugins.Kind, name: str, cls: type[Any]) -> str:
    first_line = one_line((cls.__doc__ or "").strip().partition("\n")[0])
    if kind == "taskset" and name in _RUN_ON:
        return f"{first_line} (Has run on {_RUN_ON[name]}.)"
    untried = kind == "taskset" and name in _NEVER_RUN_ON_REAL_DATA
    return f"{first_line} (Never run on its real data.)" if untried else first_line


def _summary(kind: plugins.Kind, name: str) -> str:
    try:
        return _description(kind, name, _find(kind, name))
    except ConfigError as error:
        return f"(unavailable: {one_line(str(error))})"


def _details(kind: plugins.Kind, name: str) -> str:
    cls = _find(kind, name)
    config = plugins.type_argument(cls, _KINDS[kind][2])
    own_first = [field for base in config.__mro__ for field in inspect.get_annotations(base)]
    options = sorted(flags(config, (kind,)), key=lambda flag: own_first.index(flag.target.key[1]))
    heading = f"--{kind} {name}: {_description(kind, name, cls)}".removesuffix(": ")
    return f"{heading}\n\n{describe_flags(options, {}) or '  It has no options.'}"


COMMAND = Command(ListSettings, _run, argument="plugin")
