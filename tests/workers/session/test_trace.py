import asyncio
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.conversations import assert_exact, chat_for, converse, through, user
from tests.support.engine import Fail, Say, StandIn
from tests.support.token_engine import DROPS_THINKING, TokenEngine, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
REPLIES = ["ok", "ok", "the end", list(b"the end"), " padded ", "<think>hm</think>so", CALL, "long " * 20, [0xF0, 0x9F]]

steps = st.lists(
    st.tuples(
        st.sampled_from(
            ["go on", "go on", "edit", "compact", "rewind", "subagent", "twins", "retry", "abandon", "tools"]
        ),
        st.integers(0, 7),
    ),
    min_size=1,
    max_size=6,
)


class Agent:
    """Plays scripts of steps, each over a conversation of its own, all at once."""

    def __init__(self, scripts):
        self.scripts = scripts
        self.asked = []

    async def __call__(self, session):
        self.session = session
        await asyncio.gather(*(self.play(script) for script in self.scripts))

    async def ask(self, messages, tools):
        sent = copy.deepcopy(messages)
        generation = await self.session.complete(messages, tools)
        self.asked.append((sent, generation))
        return dict(generation.message)

    async def play(self, script):
        messages, tools = [user("Hi")], None
        for step, number in script:
            if step == "edit":
                messages[number % len(messages)]["content"] += "!"
            elif step == "compact":
                messages[:] = [user(f"Summary {number}"), *messages[-2:]]
            elif step == "rewind":
                del messages[1 + number % len(messages) :]
            elif step == "subagent":
                await self.ask([user(f"Errand {number}")], None)
            elif step == "twins":
                await asyncio.gather(self.ask(messages, tools), self.ask(messages, tools))
            elif step == "retry":
                await self.ask(messages, tools)
            elif step == "abandon":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(self.session.complete([*messages, user("Never mind")], tools), 0.005)
            elif step == "tools":
                tools = None if tools else TOOLS
            messages += [await self.ask(messages, tools), user(f"Next {number % 2}")]


@pytest.fixture(scope="module", params=["chat", "template", "qwen3", "sglang"])
def setup(request, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    with TokenEngine(folder, kind="sglang" if request.param == "sglang" else "vllm") as engine:
        renderer = {"renderer": "qwen3"} if request.param == "qwen3" else {}
        yield engine, through(engine, "chat" if request.param == "chat" else "tokens", **renderer)


@settings(max_examples=25)
@given(scripts=st.lists(steps, min_size=1, max_size=3), random=st.randoms(use_true_random=True))
def test_any_conversation_keeps_the_token_contract(setup, scripts, random):
    engine, options = setup

    async def script(prompt):
        await asyncio.sleep(60 if "Never mind" in prompt else random.random() / 200)  # any finishing order
        return Fail(500) if random.random() < 0.1 else random.choice(REPLIES)

    engine.script, engine.calls, agent = script, [], Agent(scripts)
    retries = {"model": {"first_wait": 0, "max_retries": 20}}
    output = asyncio.run(converse(agent, engine, sampling={"max_tokens": 70}, retries=retries, **options))

    assert_exact(output, engine.calls)
    assert len(output.trajectory) == len(agent.asked)
    messages = output.prompt + output.completion
    parents = output.parents or range(-1, len(messages))
    for turn, (sent, generation) in zip(output.trajectory, agent.asked, strict=True):
        assert messages[turn.message] == generation.message
        path, node = [], parents[turn.message]
        while node >= 0:
            path, node = [messages[node], *path], parents[node]
        assert path == sent
        prompt = engine.tokenizer.decode(output.branches[turn.branch].token_ids[: turn.start].tolist())
        assert [m["content"] for m in sent if m["role"] == "user"] == [
            part.removeprefix("user\n").partition("<|im_end|>")[0]
            for part in prompt.split("<|im_start|>")
            if part.startswith("user\n")
        ]
    replies = {turn.message for turn in output.trajectory}
    given_once = [(parents[at], json.dumps(m, sort_keys=True)) for at, m in enumerate(messages) if at not in replies]
    assert len(set(given_once)) == len(given_once)


async def test_a_plain_conversation_is_one_branch_and_holds_each_message_once():
    with StandIn() as engine:
        output = await converse(chat_for(5), engine)
    assert_exact(output, engine.calls)
    assert (len(output.branches), len(output.prompt), len(output.completion), output.parents) == (1, 1, 9, None)
    assert output.metrics == {"one": 1, "forks": 0, "drifts": 0}


def _with_call(**changes):
    return lambda m: m | {"tool_calls": [m["tool_calls"][0] | changes]}


def _with_arguments(arguments):
    return _with_call(function={"name": "add", "arguments": arguments})


@pytest.mark.parametrize(
    ("echo", "is_same"),
    [
        (lambda m: m | {"refusal": None, "annotations": [], "name": "agent"}, True),
        (lambda m: m | {"content": [{"type": "text", "text": "Sure. "}]}, True),
        (lambda m: m | {"content": "Sure."}, True),
        (lambda m: m | {"reasoning_content": None}, True),
        (lambda m: m | {"reasoning_content": None, "reasoning": "Hm"}, True),
        (_with_arguments('{"b":"\\u00e9","a":1}'), True),
        (_with_call(index=0), True),
        (lambda m: m | {"content": "No."}, False),
        (lambda m: m | {"reasoning_content": "Other"}, False),
        (lambda m: m | {"role": "user"}, False),
        (lambda m: m | {"tool_calls": []}, False),
        (_with_arguments('{"a": 2, "b": "é"}'), False),
        (_with_call(id="another"), False),
    ],
)
async def test_an_echo_is_the_same_message_unless_it_was_edited(echo, is_same):
    async def agent(session):
        reply = await session.complete([user("Hi")])
        await session.complete([user("Hi"), echo(reply.message), user("More.")])

    with StandIn(lambda body: Say("Sure. ", [("add", {"a": 1, "b": "é"})], reasoning="Hm")) as engine:
        output = await converse(agent, engine)
    assert_exact(output, engine.calls)
    assert output.parents == (None if is_same else [-1, 0, 0, 2, 3])


@pytest.mark.parametrize("client", ["chat", "tokens"])
async def test_a_template_that_drops_earlier_thinking_makes_a_counted_fork(tmp_path, client):
    with TokenEngine(write_tokenizer(tmp_path, DROPS_THINKING), lambda prompt: "<think>hm</think>so") as engine:
        output = await converse(chat_for(3), engine, **through(engine, client))
    assert_exact(output, engine.calls)
    assert (output.metrics["forks"], output.metrics["drifts"], output.parents) == (2, 2, None)


async def test_compaction_forks_and_is_not_drift():
    async def agent(session):
        await chat_for(2)(session)
        await session.complete([user("Summary")])

    with StandIn() as engine:
        output = await converse(agent, engine)
    assert (output.metrics["forks"], output.metrics["drifts"], output.parents) == (1, 0, [-1, 0, 1, 2, -1, 4])


async def test_twins_that_read_alike_each_keep_their_own_branch():
    async def agent(session):
        first = await session.complete([user("Hi")])
        history = [user("Hi"), first.message, user("More.")]
        second = await session.complete(history)
        await session.complete([user("Hi")])
        await session.complete([*history, second.message, user("More.")])

    with StandIn() as engine:
        output = await converse(agent, engine)
    assert [turn.branch for turn in output.trajectory] == [0, 0, 1, 0]
    assert len(output.completion) == 6


async def test_equal_ids_under_another_image_do_not_extend_a_branch():
    def look(url):
        return user([{"type": "image_url", "image_url": {"url": url}}])

    def hide_the_image(response):  # as a real model's placeholders do
        response["prompt_token_ids"][7:11] = [0] * 4

    async def agent(session):
        reply = await session.complete([look("data:cat")])
        await session.complete([look("data:dog"), reply.message, user("More.")])

    with StandIn(lambda body: Say("A pet.", edit=hide_the_image)) as engine:
        first, second = (await converse(agent, engine)).branches
    assert second.token_ids[: len(first)] == first.token_ids
    assert not any(second.loss_mask[: len(first)])
