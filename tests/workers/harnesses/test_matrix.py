"""Harness x runtime x tool placement. `python -m tests.support.matrix` runs every cell."""

import re

from envserver.workers import plugins
from tests.support.matrix import HARNESSES, PAGE, PLACEMENTS, STAND_INS, finish_the_errand, row_start
from tests.support.runtimes import CASES, every_runtime


@every_runtime
async def test_a_program_reaches_tools_that_have_a_runtime_of_their_own(case):
    await finish_the_errand(HARNESSES["command"], case, "runtime")


def test_the_page_has_a_row_for_every_harness_and_runtime():
    assert set(HARNESSES) == set(plugins.installed("harness")) - {
        "verifiers",
        "steps",
    }  # these run only their own tasks
    # Those two need a cluster or an ordinary user, so they have checks of their own, as the page says.
    assert {case.name for case in CASES} == set(plugins.installed("runtime")) - {"kubernetes", "apptainer"}
    page = PAGE.read_text()
    for case in CASES:
        verdicts = "stand-in" if case.name in STAND_INS else "passed"
        cells = rf"( ({verdicts}|refused|not runnable|not run) \|){{{len(PLACEMENTS)}}}"
        for harness in HARNESSES:
            assert re.search(re.escape(row_start(harness, case.name)) + cells, page), (harness, case.name)
