import asyncio
import threading

import pytest

from envserver import stop
from envserver.workers.session.session import RolloutStopped
from tests.support.conversations import Scored, assert_exact, chat_for, converse, through, user
from tests.support.engine import Fail, Say, StandIn
from tests.support.rollouts import rollout
from tests.support.token_engine import CHATML, TokenEngine, write_tokenizer

# With the stand-in's tokenizer, "Hi" makes a prompt of 21 tokens, a reply has 10, and "More." adds 25.
REPLY = "123456789"


@pytest.fixture(params=["vllm-chat", "vllm-tokens", "sglang-chat", "sglang-tokens"])
def engine(request, tmp_path):
    kind, client = request.param.split("-")
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: REPLY, kind) as engine:
        engine.options = through(engine, client)
        yield engine


def used(output):
    sampled = sum(sum(branch.loss_mask) for branch in output.branches)
    return sum(map(len, output.branches)) - sampled, sampled


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("max_turns", 2, (46, 20)),
        ("max_input_tokens", 71, (71, 30)),
        ("max_input_tokens", 70, (46, 20)),
        ("max_input_tokens", 20, (0, 0)),
        ("max_output_tokens", 20, (46, 20)),
        ("max_output_tokens", 23, (71, 23)),
        ("max_total_tokens", 60, (46, 14)),
        ("max_total_tokens", 56, (21, 10)),
    ],
)
async def test_a_limit_is_exact_and_the_rollout_is_still_scored(engine, limit, value, expected):
    output = await converse(chat_for(9), engine, limits={limit: value}, **engine.options)
    assert_exact(output, engine.calls)
    assert (output.stop_condition, output.is_truncated, output.reward) == (limit, True, 1)
    assert used(output) == expected


@pytest.mark.parametrize("max_tokens", [None, 30, 5000])
@pytest.mark.parametrize("turns", [2, 9])
async def test_a_full_context_truncates_whatever_maximum_was_asked_for(engine, max_tokens, turns):
    engine.max_model_len = 61 if engine.kind == "vllm" else 63  # SGLang keeps two tokens back
    output = await converse(chat_for(turns), engine, sampling={"max_tokens": max_tokens}, **engine.options)
    assert (output.stop_condition, output.is_truncated, output.reward) == ("context_length", True, 1)
    assert used(output) == (46, 15)


async def test_a_limit_past_the_context_is_clipped(engine):
    engine.max_model_len = 60
    output = await converse(chat_for(1), engine, limits={"max_total_tokens": 10**6}, **engine.options)
    assert (output.stop_condition, output.is_truncated, used(output)) == ("completed", False, (21, 10))


async def test_a_maximum_is_dropped_when_an_unlisted_context_refuses_it():
    def script(body):
        return Fail(400, "max_tokens=900 cannot be greater than max_model_len=512.") if "max_tokens" in body else "Hi"

    with StandIn(script) as engine:
        output = await converse(chat_for(1), engine, sampling={"max_tokens": 900})
    assert (output.stop_condition, output.error) == ("completed", None)


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("max_turns", 3, (63, 30)),
        ("max_input_tokens", 50, (42, 20)),
        ("max_output_tokens", 25, (63, 25)),
        ("max_total_tokens", 90, (63, 27)),
    ],
)
@pytest.mark.parametrize("max_tokens", [None, 12])
async def test_calls_in_flight_together_stay_within_a_limit(engine, limit, value, expected, max_tokens):
    async def agent(session):
        await asyncio.gather(*(session.complete([user("Hi")]) for _ in range(8)))

    sampling = {"max_tokens": max_tokens}
    output = await converse(agent, engine, sampling=sampling, limits={limit: value}, **engine.options)
    assert_exact(output, engine.calls)
    assert (output.stop_condition, used(output)) == (limit, expected)


async def test_calls_that_fit_a_limit_run_together():
    async def agent(session):
        await asyncio.gather(*(session.complete([user("Hi")]) for _ in range(3)))

    async def script(body):
        await everybody.wait()
        return "Hi"

    everybody = asyncio.Barrier(3)
    with StandIn(script) as engine:
        limits = {"max_turns": 3, "max_output_tokens": 30}
        output = await converse(agent, engine, sampling={"max_tokens": 10}, limits=limits)
    assert (output.stop_condition, len(output.branches)) == ("completed", 3)


@pytest.mark.parametrize("token_ids", [True, False])
@pytest.mark.parametrize("limit", ["max_input_tokens", "max_total_tokens"])
async def test_an_engine_that_cannot_count_ahead_stops_one_call_past_the_limit(token_ids, limit):
    with StandIn(lambda body: REPLY, token_ids) as engine:
        output = await converse(chat_for(9), engine, limits={limit: 45})
    assert (output.stop_condition, output.is_truncated, output.reward, len(engine.calls)) == (limit, True, 1, 2)


@pytest.mark.parametrize("client", ["chat", "tokens"])
@pytest.mark.parametrize(
    ("refused", "reply", "expected"),
    [
        ("not m.content", "", ("unreadable_reply", 1)),
        ("'<image>' in m.content", "An <image>.", ("unreadable_reply", 1)),
        ("m.role == 'assistant'", "Hello.", (None, None)),
        ("m.content == 'More.'", "Hello.", (None, None)),
    ],
)
async def test_a_refusal_is_scored_only_if_the_policy_s_reply_caused_it(tmp_path, client, refused, reply, expected):
    guard = f"{{% for m in messages if {refused} %}}{{{{ raise_exception('refused') }}}}{{% endfor %}}"
    with TokenEngine(write_tokenizer(tmp_path, guard + CHATML), lambda prompt: reply) as engine:
        output = await converse(chat_for(2), engine, **through(engine, client))
    assert (output.stop_condition, output.reward) == expected
    assert used(output) == (21, len(engine.calls[0].token_ids))


@pytest.mark.parametrize("last", ["Hello.", Fail(401)])
async def test_a_passing_refusal_is_not_blamed_on_the_policy(last):
    answers = ["Hello.", Fail(400), "Hello.", last]
    with StandIn(lambda body: answers.pop(0)) as engine:
        output = await converse(chat_for(2), engine)
    assert (output.reward, output.error.type, answers) == (None, "InferenceError", [])


async def test_more_tool_calls_than_a_template_takes_are_scored():
    def script(body):
        calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
        results = [message for message in body["messages"] if message["role"] == "tool"]
        if max(len(calls), len(results)) > 1:
            return Fail(400, "This model only supports single tool-calls at once!")
        return Say(tool_calls=[("bash", {"command": "true"})] * 2)

    with StandIn(script) as engine:
        output = await rollout(Scored, engine.url, harness="bash", runtime="subprocess")
    assert (output.stop_condition, output.is_truncated, output.reward) == ("unreadable_reply", True, 1)
    assert len(output.trajectory) == 1


async def test_a_stop_method_names_the_stop_condition():
    class Patient(Scored):
        @stop
        async def heard_enough(self, task, rollout):
            return rollout.turns == 2 and rollout.messages[-1] == user("More.")

    with StandIn() as engine:
        output = await converse(chat_for(9), engine, Patient)
    assert (output.stop_condition, output.is_truncated, output.reward) == ("heard_enough", False, 1)
    assert len(engine.calls) == 2


async def test_a_reply_that_comes_after_the_end_is_not_recorded():
    late, ended = [], threading.Event()

    async def agent(session):
        late.append(asyncio.create_task(session.complete([user("Slow")])))
        await session.complete([user("Hi")])

    class Waiting(Scored):
        async def finalize(self, task, rollout):
            ended.set()
            await asyncio.wait(late)

    async def script(body):
        if body["messages"] == [user("Slow")]:
            await asyncio.to_thread(ended.wait, 60)
        return "Hi"

    with StandIn(script) as engine:
        output = await converse(agent, engine, Waiting)
    assert (len(output.trajectory), output.stop_condition) == (1, "completed")
    assert isinstance(late[0].exception(), RolloutStopped)


async def test_tokens_are_counted_without_a_turn(engine):
    async def agent(session):
        counts.append(await session.count_tokens([user("Hi")]))
        await session.complete([user("Hi")])

    counts = []
    output = await converse(agent, engine, **engine.options)
    assert counts == [turn.start for turn in output.trajectory] == [21]


async def test_tokens_are_estimated_where_nothing_can_count_them():
    async def agent(session):
        image = {"type": "image_url", "image_url": {"url": "data:" + "A" * 10**6}}
        counts.extend([await session.count_tokens([user(content)]) for content in ("four" * 500, [image])])
        await session.complete([user("Hi")])

    counts = []
    with StandIn() as engine:
        await converse(agent, engine)
    assert counts == [504, 1004]
