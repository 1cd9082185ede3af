"""Collects the code and libraries that a tool server needs in a sandbox that has nothing but Python."""

import io
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from envserver.workers.errors import ConfigError
from envserver.workers.runtimes.host_python import shared_packages

_LIBRARIES = (
    "annotated_types",
    "docstring_parser",
    "msgspec",
    "psutil",
    "pydantic",
    "pydantic_core",
    "structlog",
    "tenacity",
    "typing_extensions",
    "typing_inspection",
)


def libraries() -> Path:
    """Return a folder, which every sandbox can read, with the libraries that the authoring API imports."""
    return shared_packages(_LIBRARIES)


def sources(classes: list[type]) -> bytes:
    """Return a zip of envserver's code and of the Python files that these classes come with, but no data file."""
    files = dict(_package_files("envserver.protocol")) | dict(_package_files("envserver.workers"))
    files["envserver/__init__.py"] = _file("envserver")
    for cls in classes:
        if "<locals>" in cls.__qualname__ or not _file(cls.__module__).is_file():
            raise ConfigError(f"{cls.__name__} must be defined at the top of a module to run in a runtime of its own")
        files |= _files_with(cls.__module__)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        # A package with no __init__.py is found only by its folder's own entry.
        for folder in sorted({str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}):
            zipped.mkdir(folder)
        for name, path in files.items():
            zipped.write(path, name)
    return archive.getvalue()


def _files_with(module: str) -> dict[str, Path]:
    """Find the files to send with a module: its whole package, or for a lone file the imported files beside it."""
    top, file = module.partition(".")[0], _file(module)
    if top == "envserver":  # a built-in taskset, which needs its neighbours and not the broker or the viewer
        return dict(_package_files(module.rpartition(".")[0]))
    if hasattr(sys.modules.get(top), "__path__"):
        return dict(_package_files(top))
    loaded = {f"{name}.py": _file(name) for name in list(sys.modules) if name.isidentifier()}
    return {name: path for name, path in loaded.items() if path.parent == file.parent and path.suffix == ".py"}


def _package_files(name: str) -> Iterator[tuple[str, Path]]:
    for folder in sys.modules[name].__path__:
        for path in Path(folder).rglob("*.py"):
            yield f"{name.replace('.', '/')}/{path.relative_to(folder)}", path


def _file(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or "")
