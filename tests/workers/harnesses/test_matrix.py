"""Harness x runtime x tool placement. `python -m tests.support.matrix` runs every cell."""

from envserver.workers import plugins
from tests.support.matrix import HARNESSES, PAGE, STAND_INS, finish_the_errand, row_of
from tests.support.runtimes import CASES, every_runtime


@every_runtime
async def test_a_program_reaches_tools_that_have_a_runtime_of_their_own(case):
    await finish_the_errand(HARNESSES["command"], case, "runtime")


def test_the_page_has_a_cell_for_every_harness_and_runtime():
    assert set(HARNESSES) == set(plugins.installed("harness")) - {
        "verifiers",
        "steps",
    }  # these run only their own tasks
    # Those two need a cluster or an ordinary user, so they have checks of their own, as the page says.
    assert {case.name for case in CASES} == set(plugins.installed("runtime")) - {"kubernetes", "apptainer"}
    for name, harness in HARNESSES.items():
        _, cells = row_of(PAGE.read_text(), name)
        assert cells["tools"] == ("all" if harness.takes_tools else "refused")
        for case in CASES:
            assert cells[case.name] in ("stand-in" if case.name in STAND_INS else "passed", "not runnable", "not run")
