"""Recognizes the files that decide how tests run, which the policy's work must not change."""

import fnmatch
import re
import sys
import tomllib
from typing import Any

CACHES = ("__pycache__", ".pytest_cache")
UNLISTED_FOLDERS = (
    *CACHES,
    *(".git", ".hg", ".svn", ".bzr", ".jj"),
    *(".venv", ".tox", ".nox", "site-packages", "dist-packages", "node_modules", "*.dist-info", "*.egg-info"),
)
"""Caches, version control, and installed packages, whose metadata can name a plugin."""
SHARED_SETTINGS = ("pyproject.toml", "setup.cfg")
"""Files that configure the project as well as pytest."""

_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "tox.toml", "noxfile.py"),
    *("runtests.py", ".coveragerc", "pyvenv.cfg", "sitecustomize*", "usercustomize*", "*.pyc", "*.egg", "*.egg-link"),
    *(".gitattributes", "jest.config.*", "vitest.config.*", ".mocharc*", "karma.conf.*", ".rspec", "phpunit.xml*"),
)
_PROTECTED = re.compile("|".join(map(fnmatch.translate, (*UNLISTED_FOLDERS, *_RUNNER_FILES))))
_RUNNER_MODULES = sys.stdlib_module_names | {
    *("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "attr", "tomli", "exceptiongroup"),
    *("importlib_metadata", "pkg_resources", "setuptools", "pip", "nose", "tox", "xdist", "coverage", "hypothesis"),
}


def is_protected(name: str) -> bool:
    return bool(_PROTECTED.match(name))


def is_runner_module(module: str) -> bool:
    """Say whether a test runner may import a top-level module of this name."""
    return module in _RUNNER_MODULES or module.startswith("pytest_")


def with_original_settings(name: str, changed: bytes, original: bytes) -> bytes:
    """Return a changed pyproject.toml or setup.cfg with pytest's sections as they were, or failing that, `original`."""
    own, for_pytest = _sections(changed)
    wanted = _sections(original)[1]
    result = changed if for_pytest == wanted else f"{own}\n{wanted}".encode(errors="surrogateescape")
    try:  # TOML has other ways to write a table than a section
        return original if name.endswith(".toml") and _pytest_table(result) != _pytest_table(original) else result
    except (ValueError, AttributeError, RecursionError):
        return original


def _sections(data: bytes) -> tuple[str, str]:
    """Split a file into the other sections, and pytest's."""
    parts: tuple[list[str], list[str]] = ([], [])
    is_pytest = False
    for line in data.decode(errors="surrogateescape").splitlines(keepends=True):
        if line.lstrip("\ufeff \t").startswith("["):
            is_pytest = "pytest" in line or (is_pytest and line[0] != "[")
        parts[is_pytest].append(line)
    return "".join(parts[0]), "".join(parts[1])


def _pytest_table(data: bytes) -> Any:
    return tomllib.loads(data.decode()).get("tool", {}).get("pytest")
