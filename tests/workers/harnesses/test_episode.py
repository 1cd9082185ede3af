import pytest
from structlog.testing import capture_logs

from envserver import Image, Task, User
from envserver.workers.harnesses.default import DefaultHarness
from envserver.workers.running import opening
from tests.support.rollouts import name_of
from tests.support.tools import play, taskset

PICTURE = Image(b"x").part()


class NoSystem(DefaultHarness):
    has_system_prompt = False


def message(role, content):
    return {"role": role, "content": content}


async def test_a_system_prompt_is_a_system_message_where_the_harness_has_one():
    output = await play(taskset(Task(system_prompt="Be brief.", prompt="Hi.")))
    assert output.prompt == [message("system", "Be brief."), message("user", "Hi.")]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (Task(system_prompt="S", prompt="P"), [message("user", "S\n\nP")]),
        (Task(prompt=[message("system", "S"), message("user", "P")]), [message("user", "S\n\nP")]),
        (
            Task(system_prompt="S", prompt=[message("system", "T"), message("user", "P")]),
            [message("user", "S\n\nT\n\nP")],
        ),
        (
            Task(system_prompt="S", prompt=[message("user", [PICTURE])]),
            [message("user", [{"type": "text", "text": "S"}, PICTURE])],
        ),
        (
            Task(system_prompt="S", prompt=[message("assistant", "A"), message("user", "P")]),
            [message("user", "S"), message("assistant", "A"), message("user", "P")],
        ),
        (Task(system_prompt="S"), [message("user", "S")]),
        (Task(prompt="P"), [message("user", "P")]),
    ],
)
async def test_otherwise_it_is_folded_in(task, expected):
    before = task.model_dump()
    assert (await play(taskset(task), harness=name_of(NoSystem))).prompt == expected
    assert task.model_dump() == before


async def test_it_is_folded_into_a_users_opening():
    class Opener(User):
        def respond(self, rollout):
            return None if rollout.turns else "P"

    output = await play(taskset(Task(system_prompt="S"), user=Opener), harness=name_of(NoSystem))
    assert output.prompt == [message("user", "S\n\nP")]


async def test_folding_warns_once():
    opening.warn_of_folding.cache_clear()
    with capture_logs() as logs:
        await play(taskset(), harness=name_of(NoSystem))
        assert not [line for line in logs if "folded" in line["event"]]
        for _ in range(2):
            await play(taskset(Task(system_prompt="S", prompt="P")), harness=name_of(NoSystem))
    assert [line["log_level"] for line in logs if "folded" in line["event"]] == ["warning"]
