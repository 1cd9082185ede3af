"""Harness x runtime x tool placement. `pytest -m matrix` runs every cell, and writes docs/compatibility.md's rows."""

import contextlib
import fcntl
import re
from pathlib import Path

import pytest
from mcp.server.mcpserver import MCPServer

from envserver import ConfigError
from envserver.workers import plugins
from tests.support.agents import AGENTS, Agent, assert_exact, run_errand, shell_then
from tests.support.engine import Say
from tests.support.runtimes import CASES, every_runtime, open_pool
from tests.support.sample_taskset import WORD, Errand, ErrandWithTools, Oracle
from tests.support.tools import served

PAGE = Path(__file__).parents[3] / "docs" / "compatibility.md"
PLACEMENTS = ("no tools", "beside", "shared", "runtime", "url")


def say_the_word(body):
    if body.get("tools") and not any(WORD in message["content"] for message in body["messages"]):
        return Say(None, [("the_word", {"language": "English"})]) if len(body["messages"]) < 3 else "unheard"
    return WORD


def not_on_pypi():
    pytest.skip("the program is not on PyPI")


WITHOUT_SHELL = ("default", "compact")
HARNESSES = {
    **{name: Agent(name, say_the_word, takes_tools=True) for name in WITHOUT_SHELL},
    "bash": Agent("bash", shell_then("bash", "command"), takes_tools=True),
    **AGENTS,
    "kimi-code": Agent("kimi-code", say_the_word, not_on_pypi, takes_tools=True),
}


async def take_dictation(self, task, rollout):
    await (await rollout.runtime()).write("word.txt", rollout.reply)


@contextlib.asynccontextmanager
async def placed(placement):
    """Yields the taskset's options."""
    if placement == "url":
        server = MCPServer("oracle", log_level="CRITICAL")
        server.tool()(Oracle(None).the_word)
        async with served(server.streamable_http_app()) as (url, _):
            yield {"tools": {"oracle": {"url": url}}}
    else:
        yield {} if placement == "no tools" else {"tools": {"oracle": {"placement": placement}}}


async def finish_the_errand(agent, case, placement):
    taskset = Errand if placement == "no tools" else ErrandWithTools
    if agent.name in WITHOUT_SHELL:
        taskset = type("Dictated", (taskset,), {"finalize": take_dictation})
    async with open_pool(case) as pool, placed(placement) as options:
        runtime = {"name": case.name, **pool.config.model_dump(exclude_unset=True)}
        output, calls = await run_errand(agent, taskset, runtime=runtime, taskset_options=options)
    assert_exact(output, calls)
    assert (output.reward, output.stop_condition) == (1.0, "completed")
    heard = [message["content"] for message in output.completion if message["role"] == "tool"]
    assert placement == "no tools" or WORD in heard[0]


async def cell(agent, case, placement):
    """What the table says, and why."""
    try:
        if agent.takes_tools or placement == "no tools":
            await finish_the_errand(agent, case, placement)
            return "passed", ""
        with pytest.raises(ConfigError, match="cannot call any") as refusal:
            await finish_the_errand(agent, case, placement)
        return "refused", str(refusal.value).removeprefix("taskset test: ").partition(";")[0]
    except pytest.skip.Exception as skipped:
        return "not runnable", " ".join(skipped.msg.split())


def row_start(harness, runtime):
    return f"| `{harness}` | `{runtime}` |"


def write_row(start, cells):
    reasons = "; ".join(dict.fromkeys(reason for _, reason in cells if reason))
    row = f"{start} {' | '.join(verdict for verdict, _ in cells)} | {reasons} |"
    with PAGE.open("r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        text = re.sub(rf"(?m)^{re.escape(start)}.*", lambda _: row, page.read())
        page.seek(0)
        page.write(text)
        page.truncate()


@pytest.mark.matrix
@pytest.mark.timeout(1800)  # an agent's first use installs it
@every_runtime
@pytest.mark.parametrize("harness", HARNESSES)
async def test_a_row(harness, case):
    cells, failures = [], []
    for placement in PLACEMENTS:
        try:
            cells.append(await cell(HARNESSES[harness], case, placement))
        except (Exception, pytest.fail.Exception) as failure:
            cells.append(("**failed**", ""))
            failures.append(failure)
    write_row(row_start(harness, case.name), cells)
    if failures:
        raise failures[0]


@every_runtime
async def test_a_program_reaches_tools_that_have_a_runtime_of_their_own(case):
    await finish_the_errand(HARNESSES["command"], case, "runtime")


def test_the_page_has_a_row_for_every_harness_and_runtime():
    assert set(HARNESSES) == set(plugins.installed("harness")) - {"verifiers"}  # which runs only its own tasksets
    assert {case.name for case in CASES} == set(plugins.installed("runtime"))
    page = PAGE.read_text()
    for start in (row_start(harness, case.name) for harness in HARNESSES for case in CASES):
        assert re.search(
            rf"{re.escape(start)}( (passed|refused|not runnable|not run) \|){{{len(PLACEMENTS)}}}", page
        ), start
