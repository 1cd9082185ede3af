"""Virtual environments with the real packages of GEM, OpenEnv and NeMo Gym, under the user's cache folder."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.peer import CACHE

GAMES = CACHE / "gem-0.1.0-openenv-0.10.0"
NEMO = CACHE / "nemo-gym-0.7.0"
_NEMO_PYTHON = ">=3.13.14,<3.14"
_UV = (sys.executable, "-m", "uv", "--quiet")


def install() -> None:
    if not (GAMES / "installed").exists():
        _make(GAMES, sys.executable, "gem-llm==0.1.0", "openenv==0.10.0")
    if not (NEMO / "installed").exists():
        _make(NEMO, _newer_python(), "nemo-gym==0.7.0", "gymnasium")


def _newer_python() -> str:
    """Take it from conda-forge where there is a micromamba. Otherwise uv finds or downloads one."""
    if not shutil.which("micromamba"):
        return _NEMO_PYTHON
    prefix = CACHE / "python-3.13"
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python{_NEMO_PYTHON}"], check=True
    )
    return str(prefix / "bin" / "python")


def _make(venv: Path, python: str, *requirements: str) -> None:
    """Compile no bytecode: few of their thousands of modules are ever imported."""
    subprocess.run([*_UV, "venv", "--clear", "-p", python, venv], check=True)
    subprocess.run([*_UV, "pip", "install", "-p", venv, *requirements], check=True)
    (venv / "installed").touch()
