"""Finds a taskset, harness or runtime by entry point, module or file path."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar, get_args

from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest

Kind = Literal["taskset", "harness", "runtime"]
T = TypeVar("T")

_GROUPS = {"taskset": "envserver.tasksets", "harness": "envserver.harnesses", "runtime": "envserver.runtimes"}


def installed(kind: Kind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=_GROUPS[kind])}


def find(kind: Kind, name: str, base: type[T]) -> type[T]:
    """Import a plugin's class. `name` is an entry point, `module`, `module:Class`, `file.py` or `file.py:Class`."""
    known = installed(kind)
    where, _, class_name = (known[name].value if name in known else name).partition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") or "/" in where else _import_module(where)
    except ModuleNotFoundError as error:
        if error.name and f"{where}.".startswith(f"{error.name}."):
            raise ConfigError(f"unknown {kind} {name!r}; {nearest(name, known)}") from None
        raise
    classes = {
        attribute: value
        for attribute, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and not inspect.isabstract(value)
    }
    if class_name:
        if class_name not in classes:
            raise ConfigError(f"{where} has no {kind} class {class_name!r}; {nearest(class_name, classes)}")
        return classes[class_name]
    own = {attribute: value for attribute, value in classes.items() if value.__module__ == module.__name__} or classes
    if not own:
        raise ConfigError(f"{where} defines no complete {base.__name__} subclass")
    if len(set(own.values())) > 1:
        raise ConfigError(f"{where} defines several {kind} classes ({', '.join(own)}); name one as {where}:CLASS")
    return next(iter(own.values()))


def type_argument(cls: type, base: type[T]) -> type[T]:
    """The subclass of `base` that `cls` was parameterised with, as in `Taskset[MyTask, MyConfig]`; else `base`."""
    for ancestor in cls.__mro__:
        generics: tuple[Any, ...] = vars(ancestor).get("__orig_bases__", ())
        for argument in (argument for generic in generics for argument in get_args(generic)):
            if inspect.isclass(argument) and issubclass(argument, base):
                return argument
    return base


def missing_extra(what: str, extra: str) -> ConfigError:
    """Return the error for a missing extra. While an ImportError is handled, it names the module."""
    cause = sys.exception()
    module = f" (cannot import {cause.name})" if isinstance(cause, ImportError) and cause.name else ""
    return ConfigError(f"{what} needs the {extra!r} extra{module}: pip install 'envserver[{extra}]'")


def _import_module(name: str) -> ModuleType:
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is not the name of an entry point, a module or a .py file")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # A name of its own, so that a file called math.py does not replace the standard module.
    name = f"_envserver_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"no Python file at {path}")
    sys.path.append(str(path.parent))  # it may import the files beside it
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
