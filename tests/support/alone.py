"""Makes a venv that holds what `pip install 'envserver[EXTRA]'` would bring and no more, as links into this one."""

import sysconfig
import tomllib
import venv
from importlib.metadata import distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.sources import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def python_with(extra, folder):
    """Return the new venv's interpreter. Raises `PackageNotFoundError` if this venv lacks something that it needs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    wanted = PROJECT["dependencies"] + (PROJECT["optional-dependencies"][extra] if extra else [])
    [ours] = distributions(name="envserver", path=[sysconfig.get_path("purelib")])  # not the checkout's egg-info
    for found in (ours, *map(distribution, _with_dependencies(wanted))):
        for entry in _entries(found):
            if not (link := packages / entry).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(found.locate_file(entry))
    return folder / "bin" / "python"


def _with_dependencies(requirements):
    """Return the names of the distributions that these requirements lead to, by their installed metadata."""
    seen, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, under_extra = waiting.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": under_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(line, extra) for line in distribution(name).requires or ()]
    return {name for name, _ in seen}


def _entries(found):
    """Return a distribution's top-level files and folders, and its programs."""
    paths = [line.partition(",")[0] for line in found.read_text("RECORD").splitlines()]
    return {path if path.startswith("../") else path.partition("/")[0] for path in paths} - {"__pycache__"}
