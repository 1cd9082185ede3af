"""`envserver init`."""

import importlib.util
import keyword
import re
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

from envserver._cli.commands import Command
from envserver.workers import plugins
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_LONGEST_NAME = 40


class InitSettings(Options):
    name: str
    """The folder to make. Its last part names the package and the taskset, as in `tasksets/word-game`."""
    add_tool: bool = False
    """Give the model a tool."""
    add_user: bool = False
    """Add a simulated user, who answers the model."""
    add_harness: bool = False
    """Add a harness of the taskset's own."""


def _run(settings: InitSettings) -> None:
    folder = Path(settings.name).expanduser()
    name = _taskset_name(folder.absolute().name if settings.name else "")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder")
    _check_unclaimed(name, settings)
    for relative, text in _render(name, settings).items():
        path = folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(path)
    where = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(f"\nNext:\n  pip install -e {where}\n  envserver validate {name}\n  envserver eval {name} -n 5")


def _taskset_name(given: str) -> str:
    if not given.isascii() or not _NAME.fullmatch(given.lower()) or len(given) > _LONGEST_NAME:
        raise ConfigError(
            f"{given!r} cannot name a package: start with a letter, and use up to {_LONGEST_NAME} letters, digits "
            "and single dashes, as in word-game"
        )
    return given.lower().replace("_", "-")


def _check_unclaimed(name: str, settings: InitSettings) -> None:
    module = name.replace("-", "_")
    if name in plugins.installed("taskset") or (settings.add_harness and name in plugins.installed("harness")):
        raise ConfigError(f"a taskset or harness called {name} is installed already; choose another name")
    if keyword.iskeyword(module):
        raise ConfigError(f"{module} is a Python keyword; choose another name")
    # A bare folder on the path is found too, but it has no origin, and a real package wins over it.
    if module in sys.stdlib_module_names or getattr(importlib.util.find_spec(module), "origin", None):
        raise ConfigError(f"Python has a module called {module} already; choose another name")


def _render(name: str, settings: InitSettings) -> dict[str, str]:
    import jinja2  # not needed for --help

    module = name.replace("-", "_")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("envserver._cli"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    files = {
        "pyproject.toml": True,
        "README.md": True,
        f"src/{module}/__init__.py": True,
        f"src/{module}/taskset.py": True,
        f"src/{module}/tools.py": settings.add_tool,
        f"src/{module}/user.py": settings.add_user,
        f"src/{module}/harness.py": settings.add_harness,
        "tests/test_taskset.py": True,
    }
    stem = name.title().replace("-", "")
    values = settings.model_dump() | {"name": name, "module": module, "stem": stem, "version": version("envserver")}
    return {
        path: templates.get_template(f"{Path(path).name}.jinja").render(values)
        for path, wanted in files.items()
        if wanted
    }


COMMAND = Command(InitSettings, _run, argument="name")
