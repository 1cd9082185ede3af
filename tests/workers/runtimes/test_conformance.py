"""Every runtime passes the conformance suite, and its command tells an author what is wrong."""

import subprocess
import sys

import pytest

from envserver._checks.runtime import OUTPUT_LIMIT, RULES, hold_to
from tests.support.runtimes import every_runtime, open_pool

# A whole runtime, on the public names alone.
OWN_RUNTIME = """
import asyncio, shutil, tempfile
from envserver import RemoteConfig, RemoteRuntime, Stream

class FolderConfig(RemoteConfig):
    pass

class FolderRuntime(RemoteRuntime[FolderConfig]):
    isolates = False
    folder = process = None

    async def create(self):
        self.folder = tempfile.mkdtemp()

    async def execute(self, argv):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        self.process = process = await asyncio.create_subprocess_exec(*argv, cwd=self.folder, **pipes)

        async def write(data):
            process.stdin.write(data)
            await process.stdin.drain()

        return Stream(write, chunks(process.stdout), chunks(process.stderr))

    async def destroy(self):
        if self.process:
            self.process.stdin.close()
            await self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

async def chunks(reader):
    while data := await reader.read(65536):
        yield data
"""


@every_runtime
@pytest.mark.parametrize("rule", RULES)
async def test_rule(case, rule):
    async with open_pool(case, output_limit=OUTPUT_LIMIT) as pool:
        await hold_to(rule, pool)


def test_the_command_passes_and_fails_the_rules_of_an_authors_runtime(tmp_path):
    (tmp_path / "own.py").write_text(OWN_RUNTIME)
    command = [sys.executable, "-m", "envserver", "check-runtime", "--runtime", tmp_path / "own.py", "--only", "Worker"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    # It hands the worker's variables to commands, and that is all that is wrong with it.
    assert "FAIL  secrets of the worker are not passed on\n" in result.stdout
    assert '"hunter2" in variables' in result.stdout
    assert result.stdout.endswith("2 of 3 rules hold\n")
