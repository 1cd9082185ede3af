"""A digest of the code that scores a taskset, so that workers with different code never serve it side by side."""

import ast
import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path


def code_digest(classes: Iterable[type]) -> str:
    """Digest envserver's version, and the packages that hold these classes and their bases."""
    modules = {base.__module__ for cls in classes for base in cls.__mro__}
    files = {file for module in modules for file in _files_of(module)}
    # By content alone, since a worker on another host may keep the files elsewhere.
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join([_version().encode(), *digests])).hexdigest()[:16]


@cache
def _version() -> str:
    return version("envserver")


def _files_of(module: str) -> Iterable[Path]:
    """List a module's whole package or, for a lone file, the files beside it that it imports."""
    top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    if not file or not Path(file).is_file() or top in sys.stdlib_module_names:
        return ()
    if top == "envserver":  # the version stands for all but the built-in tasksets
        return _package(Path(file).parent) if module.startswith("envserver.tasksets.") else ()
    if folders := getattr(sys.modules.get(top), "__path__", None):
        return [path for folder in folders for path in _package(Path(folder))]
    return _with_neighbours(Path(file), set())


def _package(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*.py") if path.is_file()]


def _with_neighbours(file: Path, found: set[Path]) -> set[Path]:
    """Follow the imports in the source, since one inside a function has not run yet."""
    found.add(file)
    if file.suffix != ".py":
        return found
    for node in ast.walk(ast.parse(file.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        for neighbour in (file.parent / name.partition(".")[0] for name in names):
            if (module := neighbour.with_suffix(".py")).is_file() and module not in found:
                _with_neighbours(module, found)
            elif (neighbour / "__init__.py").is_file():
                found.update(_package(neighbour))
    return found
