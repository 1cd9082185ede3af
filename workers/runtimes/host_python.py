"""Puts the host's Python, and envserver's own programs, into sandboxes. Everything here blocks.

`copy_python` serves agents, which need the whole standard library. `standalone_command` serves Docker's supervisor,
which must start in any image. `shared_packages` serves tool servers, which use the sandbox's own Python.
`standalone_archive` serves the remote guest, in an image that has no Python.
`as_script` and `as_bytecode` pack a program into one file, for the remote guest and bubblewrap's supervisor.
"""

import compileall
import functools
import hashlib
import importlib
import importlib.util
import io
import json
import marshal
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

from envserver.workers.cache import build_once, shared_root
from envserver.workers.errors import ConfigError

BASE_PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
"""The interpreter that the worker's virtual environment is based on."""
PROGRAM, LIBRARIES = "bin/python3", "lib"
"""Where a copy of Python keeps its interpreter and its shared libraries."""

_DESCRIBE = "import json, os, sys; print(json.dumps([sys.executable, os.__file__, sys.version, sys.version_info[:2]]))"
_GLIBC = re.compile(r"ld-|lib(c|m|dl|rt|util|pthread|resolv)\.so")
_NOT_COPIED = shutil.ignore_patterns("site-packages", "dist-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
_FLAGS = ("-IS", "-Xutf8", "-c")
_LIST_IMPORTS = """
import sys
sys.path.append(sys.argv[1])
sys.modules["_ssl"] = None  # asyncio works without it, and its libraries are large
__import__(sys.argv[2])
import encodings.utf_8
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "")
"""
# Each module is registered under its real name, so that their imports of one another work unchanged.
_RUN_MODULES = """
import marshal, sys
for name, code in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    package, _, child = name.rpartition(".")
    setattr(sys.modules.setdefault(package, type(sys)(package)), child, module)
    exec(code if isinstance(code, str) else marshal.loads(code), vars(module))
module.main()
"""


@dataclass(frozen=True)
class Interpreter:
    """Describes a Python that is installed on the host."""

    program: Path
    stdlib: Path
    build: str
    version: tuple[int, ...]

    @classmethod
    def at(cls, program: str | Path) -> Self:
        """Run `program` to learn what it is. Raise ConfigError if it is no working Python."""
        try:
            answer = subprocess.check_output([program, *_FLAGS, _DESCRIBE], stdin=subprocess.DEVNULL, timeout=120)
            executable, module, build, version = json.loads(answer.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it did not report its version"
            raise ConfigError(f"{program} is not a Python that runs: {cause}") from None
        return cls(Path(executable).resolve(), Path(module).parent, build, tuple(version))

    def stdlib_in(self, folder: Path) -> Path:
        """Return where a copy of this Python in `folder` looks for its standard library."""
        return folder / self.stdlib.parent.name / self.stdlib.name


def copy_python(python: Interpreter, folder: Path) -> None:
    """Copy an interpreter and its whole standard library into `folder`. The copy uses the sandbox's own glibc."""
    shutil.copytree(python.stdlib, python.stdlib_in(folder), ignore=_NOT_COPIED)
    extensions = [path for path in python.stdlib.glob("lib-dynload/*.so") if not path.name.startswith("_tkinter")]
    _copy_binaries(python, extensions, folder, with_glibc=False)


@functools.cache
def standalone_command(root: Path, *modules: ModuleType) -> list[str]:
    """Return a command that runs the last module's `main()` in any Linux image that mounts `root`.

    It runs a small copy of the worker's Python: the files that `modules` import, with glibc and its loader.
    """
    folder = _standalone_python(root, modules)
    return [*_launcher(folder, str(folder)), *_FLAGS, f"from {modules[-1].__name__} import main; main()"]


@functools.cache
def standalone_archive(place: str, *modules: ModuleType) -> bytes:
    """Return the same small Python as a .tar.gz file. Unpacked in the folder `place`, it runs as `place/python`."""
    folder = _standalone_python(shared_root(), modules)

    def pack(draft: Path) -> None:
        script = f'#!/bin/sh\nexec {shlex.join(_launcher(folder, place))} -Xutf8 "$@"\n'.encode()
        entry = tarfile.TarInfo("python")
        entry.mode, entry.size = 0o755, len(script)
        with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
            for child in folder.iterdir():
                archive.add(child, child.name)
            archive.addfile(entry, io.BytesIO(script))  # last, so that it is there only if all the rest is

    return build_once(f"{folder.name}-{_digest([place])}.tar.gz", pack).read_bytes()


def shared_packages(names: Sequence[str]) -> Path:
    """Return a folder that every sandbox can read, with a copy of these installed packages."""
    files = [Path(str(importlib.import_module(name).__file__)) for name in names]

    def copy(draft: Path) -> None:
        for file in files:
            if file.name == "__init__.py":
                shutil.copytree(file.parent, draft / file.parent.name)
            else:
                _copy_file(file, draft / file.name)

    version = _digest([(file, file.stat().st_mtime_ns) for file in files])
    return build_once(shared_root() / f"packages-{version}", copy)


def as_script(*modules: ModuleType) -> bytes:
    """Return one script that loads `modules` in order, and calls the last one's `main()`."""
    return _RUN_MODULES.format(modules=[(module.__name__, _source(module)) for module in modules]).encode()


@functools.cache
def as_bytecode(*modules: ModuleType) -> bytes:
    """Return the same program as `as_script`, as a .pyc file for BASE_PYTHON, which then has nothing to compile."""
    compiled = [(one.__name__, marshal.dumps(compile(_source(one), one.__name__, "exec"))) for one in modules]
    code = compile(_RUN_MODULES.format(modules=compiled), "main", "exec")
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def shared_libraries(programs: list[Path]) -> list[Path]:
    """List the libraries that `programs` load, the loader among them, under the names that they ask for."""
    report = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    return sorted({Path(path) for path in re.findall(r"^\t(?:.* => )?(/.*) \(0x", report, re.MULTILINE)})


def _standalone_python(root: Path, modules: Sequence[ModuleType]) -> Path:
    version = _digest([sys.version, BASE_PYTHON, Path(__file__).read_bytes(), *map(_source, modules)])
    return build_once(root / f"standalone-python-{version}", lambda draft: _copy_imported(modules, draft))


def _launcher(folder: Path, place: str) -> list[str]:
    """Return the words that start the standalone Python in `folder`, for a sandbox that sees it at `place`."""
    loader = [f"{place}/loader", "--library-path", f"{place}/{LIBRARIES}"] if (folder / "loader").exists() else []
    return [*loader, f"{place}/{PROGRAM}"]


def _copy_imported(modules: Sequence[ModuleType], folder: Path) -> None:
    """Copy the worker's interpreter into `folder`, with `modules` and the standard modules that they import."""
    python = Interpreter.at(BASE_PYTHON)
    stdlib = python.stdlib_in(folder)
    for module in modules:
        _copy_file(Path(str(module.__file__)), stdlib / f"{module.__name__.replace('.', '/')}.py")
    listing = subprocess.check_output([BASE_PYTHON, *_FLAGS, _LIST_IMPORTS, stdlib, modules[-1].__name__], text=True)
    files = [Path(line) for line in listing.splitlines() if line and not Path(line).is_relative_to(folder)]
    extensions = [file for file in files if file.suffix == ".so"]
    (stdlib / "lib-dynload").mkdir()
    for file in files:
        place = f"lib-dynload/{file.name}" if file in extensions else str(file).rpartition(f"/{stdlib.name}/")[2]
        _copy_file(file, stdlib / place)
    compileall.compile_dir(stdlib, quiet=1)
    _copy_binaries(python, extensions, folder, with_glibc=True)


def _copy_binaries(python: Interpreter, extensions: list[Path], folder: Path, with_glibc: bool) -> None:
    """Copy an interpreter, and the shared libraries that it and `extensions` load. glibc works only with its loader."""
    _copy_file(python.program, folder / PROGRAM)
    for library in shared_libraries([python.program, *extensions]):
        if with_glibc or not _GLIBC.match(library.name):
            _copy_file(library, folder / LIBRARIES / library.name)
        if with_glibc and library.name.startswith("ld-"):
            (folder / "loader").symlink_to(f"{LIBRARIES}/{library.name}")


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _source(module: ModuleType) -> str:
    return Path(str(module.__file__)).read_text(encoding="utf-8")


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
