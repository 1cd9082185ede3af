"""What crosses from the policy's sandbox to a fresh one."""

import contextlib
import io
import tarfile

import pytest

from envserver import Sandbox, WriteError
from envserver.workers.runtimes.work.changes import Changes
from envserver.workers.runtimes.work.runner_files import with_original_settings
from tests.support.runtimes import every_runtime, open_pool

IMAGE = """
mkdir -p pkg/__pycache__ gone/__pycache__ tests .git env/bin
touch pkg/__init__.py gone/a.py env/pyvenv.cfg
for file in pkg/a.py same tests/conftest.py tests/test_a.py .git/config env/bin/pytest; do echo old > $file; done
printf '[metadata]\\nname = old\\n[tool:pytest]\\naddopts = -q\\n' > setup.cfg
ln -s /no/such/folder outside
touch -d 2020-01-01 same
"""
WORK = """
for file in pkg/a.py pkg/types.py 'a b' $'\\xff' $'two\\nlines' model.pth .git/config env/bin/pytest pytest.py json.py
do echo new > "$file"; done
rm -r gone tests outside; ln -s pkg tests
mkdir outside pluggy made x.dist-info; echo new | tee outside/file pluggy/__init__.py made/json.py made/conftest.py
printf '[tool:pytest]\\naddopts = -p mine\\n[metadata]\\nname = new\\n' > setup.cfg
ln pkg/a.py hard; ln -s pkg/a.py near; ln -s near chain; ln -s /usr/bin/env far; ln -s pkg/../.. up
ln -s loop loop; mkfifo pipe; chmod 4755 'a b'; touch -d @1000000000 'a b'
"""


@contextlib.asynccontextmanager
async def two_sandboxes(case):
    async with open_pool(case) as pool:
        pair = [await pool.acquire(Sandbox()) for _ in range(2)]
        for sandbox in pair:
            assert (await sandbox.run(IMAGE)).exit_code == 0
        yield pair


@every_runtime
async def test_only_the_work_crosses(case):
    async with two_sandboxes(case) as (used, fresh):
        await used.run(WORK)
        left_out = await fresh.copy_from(used, [".", "json.py"], exclude=["*.pth"])
        shown = await fresh.run(
            "grep -Rlx new . | LC_ALL=C sort; echo; grep -Rlx old . | sort; stat -c '%a %Y' 'a b'; ls -d g*"
        )
        new = "a b,chain,hard,json.py,made/json.py,near,outside/file,pkg/a.py,pkg/types.py,\ufffd"
        old = ".git/config,env/bin/pytest,same,tests/conftest.py"
        assert shown.stdout.replace("./", "").replace("\n", ",") == f"{new},,{old},755 1000000000,"
        assert await fresh.read("setup.cfg") == b"[metadata]\nname = new\n\n[tool:pytest]\naddopts = -q\n"
        refused = "far loop made/conftest.py pipe pluggy/__init__.py pytest.py tests up x.dist-info"
        assert sorted(path.removeprefix(f"{fresh.workdir}/") for path in left_out) == refused.split()

        await used.run("head -c 5000 /dev/zero > large")
        with pytest.raises(WriteError, match="over the limit of 4000"):
            await fresh.copy_from(used, limit=4000)
        with pytest.raises(ValueError, match="cannot hold /"):
            await fresh.copy_from(used, ["/"])


def listing(*entries):
    return "".join(f"{mode:x} {size} 2020-01-01 00:00:00.0 +0000 {name}\n" for mode, size, name in entries).encode()


def test_a_forged_listing_reaches_nothing_outside_the_work():
    file, folder, link = 0o100644, 0o40755, 0o120777
    image = [(folder, 0, "./."), (link, 4, "./lib"), (folder, 0, "./.git")]
    outside = ["../usr/bin/python3", "/usr/bin/sh", "//tests/a", "./lib/os.py", "./.git/config", "./new/x", "/app2/x"]
    forged = [*image, (link, 4, "./new"), (0o20644, 0, "./disk"), *((file, 1, name) for name in [*outside, "./ok"])]
    work = Changes(listing(*image), listing(*forged) + b"\xff junk\n", "/app", ["."], [])
    with tarfile.open(fileobj=io.BytesIO(work.archive(b"x", b"/usr\n", {}))) as archive:
        assert (archive.getnames(), work.removed()) == (["app/ok"], [])


@pytest.mark.parametrize(
    ("changed", "wanted"),
    [
        (b"[project]\nname = 'b'\n", b"[project]\nname = 'b'\n"),
        (b"[project]\n[tool.pytest.ini_options]\naddopts = '-p x'\n", b"[project]\n\n"),
        (b"tool.pytest.ini_options.addopts = '-p x'\n", b"[project]\n"),
        (b'[tool."py\\u0074est"]\naddopts = ["-p", "x"]\n', b"[project]\n"),
        (b"tool = 1", b"[project]\n"),
        (b"\xff", b"[project]\n"),
    ],
)
def test_pytests_settings_stay_as_they_were(changed, wanted):
    assert with_original_settings("pyproject.toml", changed, b"[project]\n") == wanted
