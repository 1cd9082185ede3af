"""A small resources server of our own, on the real NeMo Gym."""

import asyncio
import contextlib
import json

import pytest

from envserver import ConfigError
from envserver.tasksets._published import nemo_host, responses
from envserver.tasksets._published.child import Child
from tests.envserver.published.scripts import SAMPLES, call, heard, player
from tests.support import peers
from tests.support.engine import Fail, Say
from tests.support.network import Relay
from tests.support.rollouts import worker

ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
ROW = {"responses_create_params": {"input": "Make 3.", "tools": [ADD], "parallel_tool_calls": False}, "target": 3}


@pytest.fixture(scope="module")
def url():
    settings = {"server": str(SAMPLES / "tally"), "config": None, "args": {}, "kind": None}
    child = Child(nemo_host.__name__, peers.nemo_venv(), settings)
    yield child.facts["url"]


@pytest.fixture
def nemo(engine, url, tmp_path):
    @contextlib.asynccontextmanager
    async def nemo(rows=(ROW,), **options):
        (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        async with worker("nemo-gym", engine.url, {"url": url, "data": str(data)} | options) as run:
            yield player(engine, run)

    return nemo


async def test_each_rollout_has_its_own_session_and_is_verified(nemo, engine):
    async with nemo() as play:
        right, wrong = await asyncio.gather(
            play(call("add", amount=1), call("add", amount=2), Say("Done", reasoning="So.")),
            play(call("add", amount=2), "<think>Hm.</think>Done"),
        )
    assert heard(right, "tool") == ['{"total":1}', '{"total":3}']
    assert (right.reward, wrong.reward, len(right.branches)) == (1, -1, 1)
    assert (right.metrics["items"], wrong.metrics["items"], wrong.metrics["text"]) == (6, 4, 4)
    assert engine.calls[-1].body["parallel_tool_calls"] is False


async def test_bad_calls_are_answered_and_the_servers_other_routes_are_out_of_reach(nemo):
    async with nemo() as play:
        output = await play(call("add", amount="x"), call("add", "[1"), call("verify", ROW), call("add", amount=3), "")
    expected = ["int_parsing", "Invalid tool call arguments", "Unknown tool", '"total":3']
    assert all(words in text for words, text in zip(expected, heard(output, "tool"), strict=True))
    assert output.reward == 1


async def test_a_masked_sample_and_a_broken_verifier_have_no_reward(nemo):
    async with nemo([ROW, ROW | {"target": -1}]) as play:
        masked, broken = await play("mask"), await play("Done", example_id=1)
    assert (masked.reward, masked.error.type) == (broken.reward, broken.error.type) == (None, "ScoringError")
    assert masked.error.message == "the server masked this sample: no judge"
    assert "/verify answered 500" in broken.error.message


async def test_a_reply_that_breaks_the_verifier_or_meets_a_limit_is_scored(nemo):
    async with nemo(max_steps=3) as play:
        poison, endless = await play("poison"), await play(call("add", amount=1))
        unanswered = await play(Fail(400, "This model's maximum context length is 9 tokens."))
    assert (unanswered.reward, unanswered.stop_condition) == (-1, "context_length")
    assert (poison.reward, poison.metrics["crashed"]) == (-1, 1)
    assert (endless.reward, endless.stop_condition) == (1, "max_steps")


async def test_a_server_that_goes_away_is_a_fault(nemo, url):
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(Relay(url))
        async with nemo(url=relay.url) as play:
            output = await play(lambda body: stack.close() or call("add", amount=3))
    assert (output.reward, output.error.type) == (None, "ToolServerError")


async def test_the_reset_and_step_kind_gives_credit_and_closes_its_sessions(nemo):
    async with nemo(kind="steps") as play:
        failed, crashed, endless = await play("1", Fail(403)), await play("1", "one"), await play("0")
        won = await play("1", call("add"), "2")
    assert (failed.reward, crashed.reward, crashed.stop_condition) == (None, -0.5, "environment_crash")
    assert (endless.reward, endless.stop_condition) == (-2.5, "max_steps")
    assert [turn.credit or 0 for turn in won.trajectory] == [-0.25, 0, 1]
    assert (heard(won, "user"), heard(won, "tool")) == (["Make 3.", "1 open", "more"], ['"seen"'])


async def test_a_refused_action_is_scored_and_a_lost_session_is_not(nemo):
    async with nemo([ROW | {"refusal": text} for text in ("No action.", "Session not found.")], kind="steps") as play:
        refused, lost = await play("1"), await play("1", example_id=1)
    assert (refused.reward, refused.stop_condition) == (0, "environment_crash")
    assert (lost.reward, lost.error.type) == (None, "TasksetError")


async def test_one_of_their_servers_runs_by_name_on_its_own_examples(engine):
    async with worker("nemo-gym", engine.url, {"server": "mcqa", "venv": peers.nemo_venv()}) as run:
        play = player(engine, run)
        rewards = [(await play(rf"\boxed{{{letter}}}")).reward for letter in "ABCDEFGHIJ"]
    assert sorted(rewards) == [0] * 9 + [1]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("text", "must be a JSON object"),
        ({"input": [{"role": "user"}]}, "not a Responses API"),
        ({"input": [{"role": "User", "content": "Hi"}]}, "role is 'User'"),
        ({"input": "Hi", "tools": [{"type": "function", "function": {"name": "add"}}]}, "a tool has no name"),
    ],
)
async def test_a_bad_row_is_refused_with_its_line(nemo, given, words):
    with pytest.raises(ConfigError, match=f"line 2.*{words}"):
        async with nemo([ROW, {"responses_create_params": given}]):
            pass


def test_an_input_with_a_history_becomes_a_chat():
    picture = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "data:,"}]
    history = [
        {"role": "user", "content": picture},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "0"},
    ]
    called = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    assert responses.prompt({"instructions": "Be brief.", "input": history}) == [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}],
        },
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "1", "content": "0"},
    ]
