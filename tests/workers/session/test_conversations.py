"""What a reward sees of a rollout that has more than one conversation."""

import pytest

from envserver import Task, Taskset, TasksetConfig, reward
from tests.support.conversations import converse, user
from tests.support.engine import StandIn

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


class Seen(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="the task")]

    @reward
    def look(self, task, rollout):
        texts = [[message["content"] for message in each] for each in (rollout.messages, *rollout.conversations)]
        rollout.info.update(reply=rollout.reply, main=texts[0], all=texts[1:])
        return 1.0


def system(text):
    return {"role": "system", "content": text}


async def seen(agent):
    with StandIn(lambda body: f"re: {body['messages'][-1]['content']}") as engine:
        output = await converse(agent, engine, Seen)
    return output.info if output.error is None else output.error


async def test_after_a_fork_the_messages_are_one_real_conversation():
    async def agent(session):
        first = await session.complete([user("a")])
        await session.complete([user("b")])
        await session.complete([user("a"), first.message, user("c")])

    main = ["a", "re: a", "c", "re: c"]
    assert await seen(agent) == {"reply": "re: c", "main": main, "all": [["b", "re: b"], main]}


async def test_a_harness_marks_its_side_calls():
    async def agent(session):
        await session.complete([user("a")])
        await session.complete([user("title")], side=True)

    assert await seen(agent) == {
        "reply": "re: a",
        "main": ["a", "re: a"],
        "all": [["a", "re: a"], ["title", "re: title"]],
    }


MAIN = [system("agent"), user("Do the task.")]


@pytest.mark.parametrize(
    ("calls", "reply"),
    [
        ([(MAIN, TOOLS), ([user("A title for: the task")], None)], "Do the task."),
        ([([user("A title for: the task")], None), (MAIN, TOOLS)], "Do the task."),
        ([(MAIN, None), ([system("titles"), user("A title?")], None)], "Do the task."),
        ([(MAIN, TOOLS), ([system("agent"), user("A title?")], None)], "Do the task."),
        ([(MAIN, TOOLS), ([system("sub-agent"), user("Search.")], TOOLS)], "Do the task."),
        ([(MAIN, TOOLS), ([system("agent"), user("A summary.")], TOOLS)], "A summary."),
        ([([user("Plan the task.")], None), ([user("Now solve the task.")], None)], "Now solve the task."),
    ],
    ids=["title last", "title first", "no tools", "same system prompt", "sub-agent", "compaction", "pipeline"],
)
async def test_a_programs_side_call_is_not_the_reply(calls, reply):
    async def agent(session):
        for messages, tools in calls:
            await session.complete(messages, tools, untrusted=True)

    info = await seen(agent)
    assert info["reply"] == info["main"][-1] == f"re: {reply}"
    assert len(info["all"]) == 2


async def test_an_unknown_option_is_refused_even_if_the_harness_carries_on():
    async def agent(session):
        await session.complete([user("a")])
        with pytest.raises(Exception, match="no option 'model'"):
            await session.complete([user("b")], None, {"model": "judge"})

    error = await seen(agent)
    assert (error.type, "no option 'model'" in error.message) == ("HarnessError", True)
