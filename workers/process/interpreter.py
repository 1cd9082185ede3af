"""Chooses the tasksets that a worker serves, and the Python that they need."""

import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from envserver.workers import plugins
from envserver.workers.authoring.taskset import Taskset, TasksetConfig
from envserver.workers.config import RolloutConfig, TasksetChoice
from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest
from envserver.workers.running.own_settings import named_python, split_options

_PRINT_VERSION = "import envserver, importlib.metadata as m; print(m.version('envserver'))"


def choose(config: RolloutConfig, asked: list[str]) -> tuple[list[str], str | None]:
    """Return the tasksets to load, and their Python if they have their own.

    With none asked for, those are all that can run in this Python.
    """
    for name in set(asked) - config.tasksets.keys():
        raise ConfigError(f"the server has no taskset {name!r}; {nearest(name, config.tasksets)}")
    pythons = {name: _python(config.tasksets[name], config) for name in asked or config.tasksets}
    if not asked and (here := [name for name, python in pythons.items() if python is None]):
        return here, None
    [python, *others] = set(pythons.values())
    if others:
        raise ConfigError(
            f"{', '.join(pythons)} need different Pythons; give each its own `envserver worker --tasksets`"
        )
    return list(pythons), python and _checked(python, ", ".join(pythons))


def _python(choice: TasksetChoice, config: RolloutConfig) -> str | None:
    if (python := named_python(choice)) is None:
        return None
    try:
        cls = plugins.find("taskset", choice.name, Taskset)  # type: ignore[type-abstract]
    except (Exception, SystemExit):  # it needs what only that Python has
        return python
    return split_options(choice, plugins.type_argument(cls, TasksetConfig), config)[0].python


def _checked(python: str, tasksets: str) -> str:
    path = Path(python).expanduser()
    if (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)) is None:
        raise ConfigError(f"taskset {tasksets}: there is no Python at {python}")
    theirs = subprocess.run([found, "-P", "-c", _PRINT_VERSION], capture_output=True, text=True, check=False)
    if theirs.stdout.split()[-1:] != [ours := version("envserver")]:
        raise ConfigError(f"taskset {tasksets}: {python} needs envserver {ours} installed")
    return str(found)
