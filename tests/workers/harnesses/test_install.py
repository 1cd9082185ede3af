"""Installs from a wheel that the test makes, so no registry is asked."""

import asyncio
import shutil
import subprocess
import sys
import zipfile

import pytest
from structlog.testing import capture_logs

from envserver import ConfigError
from envserver.workers.cache import shared_root
from envserver.workers.harnesses.agents.terminus import Terminus, TerminusConfig
from envserver.workers.harnesses.install import LIBRARIES, PACKAGES, PYTHON, install
from envserver.workers.runtimes.host_python import Interpreter

pytest.importorskip("uv")


@pytest.fixture
def pins(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    (path := tmp_path / "tiny.txt").write_text(f"{tmp_path}/tiny-1-py3-none-any.whl\n")
    return path


def make_wheel(pins):
    with zipfile.ZipFile(pins.read_text().strip(), "w") as wheel:
        wheel.writestr("tiny.py", "WORD = 'here'")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")


async def test_rivals_install_once_and_the_folder_works_anywhere(pins, tmp_path):
    make_wheel(pins)
    python = Interpreter.at(sys.executable)
    with capture_logs() as logs:
        [folder] = set(await asyncio.gather(*(install("tiny", pins, python) for _ in range(4))))
    assert len(logs) == 1

    moved = shutil.move(folder, tmp_path / "moved")
    env = {"LD_LIBRARY_PATH": f"{moved}/{LIBRARIES}", "PYTHONPATH": f"{moved}/{PACKAGES}"}
    script = "import ssl, tiny; print(tiny.WORD, ssl.__file__)"
    printed = subprocess.check_output([f"{moved}/{PYTHON}", "-S", "-c", script], env=env, text=True)
    assert printed.startswith(f"here {moved}/")


async def test_a_failed_install_names_its_cause_and_is_never_taken_for_a_whole_one(pins):
    with pytest.raises(ConfigError, match=r"cannot install tiny: .*tiny-1-py3"):
        await install("tiny", pins)
    assert not [path for path in (shared_root() / "agents").iterdir() if path.is_dir()]

    make_wheel(pins)
    folder = await install("tiny", pins)
    assert [path.name for path in (folder / PACKAGES).glob("*.py")] == ["tiny.py"]
    pins.write_text(pins.read_text() + "# changed\n")
    assert await install("tiny", pins) != folder


async def test_an_unfit_python_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="not a Python that runs"):
        await Terminus(TerminusConfig(python="/nowhere/python")).prepare()
    monkeypatch.setattr(Terminus, "oldest_python", (3, 99))
    with pytest.raises(ConfigError, match=r"Python 3\.99 or later: name one with --harness\.python"):
        await Terminus(TerminusConfig()).prepare()
