"""A few files of the worker's own Python, with its loader and libraries, that run `docker_init` in any image."""

import compileall
import functools
import hashlib
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from envserver.workers.runtimes.docker import init as docker_init
from envserver.workers.runtimes.host_python import BASE_PYTHON, shared_libraries
from envserver.workers.runtimes.shared_folder import build_once
from envserver.workers.runtimes.supervisor import program as bubblewrap_init

_STDLIB = Path(sys.platlibdir, f"python{sysconfig.get_config_var('py_version_short')}")
_OWN_MODULES = {module.__name__: Path(str(module.__file__)) for module in (bubblewrap_init, docker_init)}
_FLAGS = ("-IS", "-Xutf8", "-c")
_LIST_MODULES = f"""
import sys
sys.path.append(sys.argv[1])
import {docker_init.__name__}, encodings.utf_8
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "")
"""


@functools.cache
def command(root: Path) -> list[str]:
    """Makes the bundle in `root` unless it is there, and gives the command that runs it. Blocks."""
    sources = [sys.version.encode(), bytes(BASE_PYTHON), Path(__file__).read_bytes()]
    sources += [path.read_bytes() for path in _OWN_MODULES.values()]
    bundle = root / f"docker-init-{hashlib.sha256(b''.join(sources)).hexdigest()[:12]}"
    build_once(bundle, _build)
    loader = [f"{bundle}/loader", "--library-path", f"{bundle}/lib"] if (bundle / "loader").exists() else []
    return [*loader, f"{bundle}/bin/python", *_FLAGS, f"import {docker_init.__name__} as init; init.main()"]


def _build(bundle: Path) -> None:
    stdlib = bundle / _STDLIB
    for name, source in _OWN_MODULES.items():
        _copy(source, stdlib / f"{name.replace('.', '/')}.py")
    listing = subprocess.check_output([BASE_PYTHON, *_FLAGS, _LIST_MODULES, stdlib], text=True)
    modules = [Path(line) for line in listing.splitlines() if line and not Path(line).is_relative_to(bundle)]
    extensions = [module for module in modules if module.suffix == ".so"]
    (stdlib / "lib-dynload").mkdir()
    for module in modules:
        place = f"lib-dynload/{module.name}" if module in extensions else str(module).rpartition(f"/{stdlib.name}/")[2]
        _copy(module, stdlib / place)
    compileall.compile_dir(stdlib, quiet=1)
    _copy(BASE_PYTHON, bundle / "bin/python")
    for library in shared_libraries([BASE_PYTHON, *extensions]):
        _copy(library, bundle / "lib" / library.name)
        if library.name.startswith("ld-"):
            (bundle / "loader").symlink_to(f"lib/{library.name}")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
