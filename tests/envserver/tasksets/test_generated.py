import pytest

from tests.support.server import Command
from tests.support.tools import play


@pytest.mark.parametrize("name", ["reverse-text", "glossary", "alphabet-sort", "color-codeword"])
def test_gold_scores_full_marks_and_nothing_does_not(name):
    with Command("validate", name, "-n", "20") as command:
        assert command.wait() == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [("reverse-text", {}), ("glossary", {}), ("alphabet-sort", {"turns": 1}), ("color-codeword", {"turns": 1})],
)
async def test_reasoning_is_no_part_of_the_answer(name, options):
    answer = (await play(name, taskset_options=options)).answer
    reply = ", ".join(answer) if isinstance(answer, list) else answer
    assert (await play(name, f"<think>Let me see.</think>\n{reply}", taskset_options=options)).reward == 1
    assert (await play(name, f"<think>{reply}", taskset_options=options)).reward == 0
