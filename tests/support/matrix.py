"""Runs every harness in every runtime, with tools in every place, and rewrites the compatibility page's cells.

    python -m tests.support.matrix [--harness NAME ...] [--runtime NAME ...]

An agent's first use installs it: about 2 GB for all of them. The exit status is 1 if a cell failed.
"""

import argparse
import contextlib
import re
import sys
import traceback
from pathlib import Path

import pytest
import uvloop
from mcp.server.mcpserver import MCPServer

from envserver import ConfigError
from tests.support.agents import AGENTS, Agent, assert_exact, run_errand, shell_then
from tests.support.engine import Say
from tests.support.runtimes import CASES, open_pool
from tests.support.sample_taskset import WORD, Errand, ErrandWithTools, Oracle
from tests.support.tools import served

PAGE = Path(__file__).parents[2] / "docs/reference/compatibility.md"
STAND_INS = ("modal", "prime")
FAILED = "**failed**"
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
    """Runs one combination, and returns its verdict and the reason for it."""
    try:
        if agent.takes_tools or placement == "no tools":
            await finish_the_errand(agent, case, placement)
            return "stand-in" if case.name in STAND_INS else "passed", ""
        with pytest.raises(ConfigError, match="cannot call any") as refusal:
            await finish_the_errand(agent, case, placement)
        return "refused", str(refusal.value).removeprefix("taskset test: ").partition(";")[0]
    except pytest.skip.Exception as skipped:
        return "not runnable", " ".join(skipped.msg.split())
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        return FAILED, ""


def row_of(page, harness):
    """Returns a harness's line of the table, and its cells by the headings of their columns."""
    heading, line = (re.search(rf"(?m)^\| {start} \|.*", page)[0] for start in ("harness", f"`{harness}`"))
    names, cells = (text.strip("| ").split(" | ") for text in (heading.replace("`", ""), line))
    return line, dict(zip(names, cells, strict=True))


def write_cell(harness, runtime, results):
    """A refusal is the right outcome for a harness with no tools, so the other verdicts make the cell."""
    verdict = ", ".join(sorted({verdict for verdict, _ in results} - {"refused"}))
    line, cells = row_of(page := PAGE.read_text(), harness)
    PAGE.write_text(page.replace(line, f"| {' | '.join((cells | {runtime: verdict}).values())} |"))
    print(f"{harness} on {runtime}: {verdict}", *{reason for _, reason in results if reason}, sep="; ", flush=True)


def main():
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--harness", nargs="+", choices=HARNESSES, default=HARNESSES)
    parser.add_argument("--runtime", nargs="+", choices=cases, default=cases)
    chosen = parser.parse_args()
    failed = False
    for harness in chosen.harness:
        for runtime in chosen.runtime:
            cells = [uvloop.run(cell(HARNESSES[harness], cases[runtime], placement)) for placement in PLACEMENTS]
            write_cell(harness, runtime, cells)
            failed |= any(verdict == FAILED for verdict, _ in cells)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
