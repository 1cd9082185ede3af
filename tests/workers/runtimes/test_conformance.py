"""Every runtime passes the conformance suite, and its command tells an author what is wrong."""

import subprocess
import sys

import pytest

from envserver._checks.runtime import OUTPUT_LIMIT, RULES, try_rule
from envserver.workers.runtimes.base import Sandbox
from tests.docs.manual import example
from tests.support.runtimes import RuntimeCase, every_runtime, open_pool


@every_runtime
@pytest.mark.parametrize("rule", RULES)
async def test_rule(case, rule):
    async with open_pool(case, output_limit=OUTPUT_LIMIT) as pool:
        await try_rule(rule, pool)


def test_the_command_passes_and_fails_the_rules_of_an_authors_runtime(tmp_path):
    (tmp_path / "own.py").write_text(example("writing-a-runtime.md", "class FolderRuntime"))
    command = [sys.executable, "-m", "envserver", "check-runtime", "--runtime", tmp_path / "own.py", "--only", "Worker"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    # It hands the worker's variables to commands, and that is all that is wrong with it.
    assert "FAIL  secrets of the worker are not passed on\n" in result.stdout
    assert '"hunter2" in variables' in result.stdout
    assert result.stdout.endswith("2 of 3 rules hold\n")


async def test_sandboxes_that_see_each_others_processes_kill_only_their_own(tmp_path):
    (tmp_path / "own.py").write_text(example("writing-a-runtime.md", "class FolderRuntime"))
    async with open_pool(RuntimeCase(str(tmp_path / "own.py"))) as pool:
        first = await pool.acquire(Sandbox())
        waiting = await first.background("until test -e done; do sleep 0.02; done")
        second = await pool.acquire(Sandbox())
        await (await second.background("sleep 60")).kill()  # it has the same number as the first one's command
        assert await second.kill_all()
        await first.write("done", "")
        assert await waiting.wait() == 0
