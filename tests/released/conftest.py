import sys
from pathlib import Path

import pytest

from tests.released.install import COMMIT, Version, has_commit, install


@pytest.fixture(scope="session")
def release():
    """The folder of the released install."""
    if not has_commit():
        pytest.skip(f"this clone lacks the released commit {COMMIT[:7]}; `git fetch --unshallow` brings it")
    return install()


@pytest.fixture
def released(release, tmp_path):
    return Version(release / "bin/python", tmp_path)


@pytest.fixture
def today(tmp_path):
    return Version(Path(sys.executable), tmp_path)
