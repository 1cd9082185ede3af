"""The default client: which path each call takes, and what start-up says of the engine."""

import contextlib
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from envserver import Client
from envserver.protocol.policy import PolicyState
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.inference.calls import ModelRequest
from envserver.workers.inference.cautions import path_taken, training_cautions
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.inference.paths import Needs
from envserver.workers.timing.time_limit import TimeLimit
from tests.support.conversations import Scored, assert_exact, chat_for, converse, harness_of, user
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker
from tests.support.server import Serve
from tests.support.token_engine import CHATML, MARKERS, Sample, TokenEngine, write_tokenizer
from tests.support.updates import Chat

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
IMAGE = user([{"type": "image_url", "image_url": {"url": "data:"}}])
THOUGHT = {"reasoning": "hm"}
NO_TOOLS = CHATML[CHATML.index("{% for m") :]


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: list(b"the sum"), request.param) as engine:
        yield engine


def paths(engine):
    return ["chat" if "messages" in call.body else "ids" for call in engine.calls]


async def examined(engine, tools=TOOLS, **settings):
    """Returns the endpoint as start-up found it, after a rollout of two turns."""
    async with worker(
        Scored, engine.url, harness=harness_of(chat_for(2, tools=tools)), model="base", **settings
    ) as run:
        await run()
        return run.endpoint


async def test_a_multi_turn_rollout_takes_token_in_and_a_single_turn_loads_no_tokenizer(engine):
    async with worker(Chat, engine.url, model="base") as run:
        [output] = await run()
        assert "take token-in" in path_taken(run.endpoint)
    assert_exact(output, engine.calls)
    assert (len(output.branches), paths(engine)) == (1, ["ids"] * 3)
    (engine.folder / "tokenizer.json").write_text("{")
    async with worker(Scored, engine.url, model="base") as run:
        await run()
        assert not path_taken(run.endpoint)
    assert paths(engine)[3:] == ["chat"]


async def test_what_only_the_chat_route_can_do_takes_it(engine):
    async def agent(session):
        messages = [user("Hi")]
        await session.complete(messages, TOOLS, {"tool_choice": "required"})
        for said in (user("More."), IMAGE, user("More."), None):
            messages += [(await session.complete(messages, TOOLS)).message, said]

    output = await converse(agent, engine, model="base")
    assert_exact(output, engine.calls)
    assert paths(engine) == ["chat", "ids", "ids", "chat", "chat"]
    assert [turn.constrained for turn in output.trajectory] == [True, False, False, False, False]
    await converse(chat_for(1), engine, model="base", sampling={"extra_body": {"documents": []}})
    assert paths(engine)[5:] == ["chat"]


@pytest.mark.parametrize("client", ["chat", "tokens"])
@pytest.mark.parametrize(("kind", "constrained"), [("json_object", True), ("text", False)])
async def test_a_turn_says_whether_a_grammar_constrained_it(engine, client, kind, constrained):
    async def agent(session):
        await session.complete([user("Hi")], None, {"response_format": {"type": kind}})

    output = await converse(agent, engine, model="base", inference={"client": client})
    assert output.trajectory[0].constrained == constrained


@pytest.mark.parametrize(
    ("ours", "tools", "words"),
    [
        (CHATML.replace("m.role", "m.role | replace('assistant', 'bot')"), None, "multi-turn rollouts take the chat"),
        (CHATML.replace("tools | tojson", "tools"), TOOLS, "calls with tools take the chat"),
    ],
)
async def test_another_rendering_than_the_engine_s_means_chat(engine, tmp_path_factory, ours, tools, words):
    folder = write_tokenizer(tmp_path_factory.mktemp("ours"), ours)
    line = path_taken(await examined(engine, tools, inference={"tokenizer": str(folder)}))
    assert words in line and "rendered differently" in line
    assert paths(engine) == ["chat"] * 2


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("engine_parses", [True, False])
async def test_tool_calls_that_we_cannot_parse_are_left_to_the_engine(tmp_path, kind, engine_parses):
    folder = write_tokenizer(tmp_path, CHATML.replace("tool_call>", "invoke>"), MARKERS[:3])
    with TokenEngine(folder, kind=kind) as engine:
        engine.has_tool_parser = engine_parses
        endpoint = await examined(engine, None)
        assert paths(engine) == ["ids"] * 2 and "no parser" in path_taken(endpoint)
        assert ["--tool-call-parser" in warning for warning in endpoint.warnings] == [True] * (not engine_parses)


@pytest.mark.parametrize(("thinking", "path"), [("<think>hm", "ids"), ("[THINK]hm", "chat")])
async def test_reasoning_that_only_the_engine_can_find_means_chat(engine, thinking, path):
    engine.probe_reply = Sample(thinking, edit=show_reasoning)
    await examined(engine)
    assert paths(engine) == [path] * 2


CALL = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("reply", ["<think>hm</think>\n\nso", "<think>hm", f" See {CALL} there."])
async def test_what_the_engine_leaves_in_a_reply_s_text_stays_there(engine, reply):
    engine.script = lambda prompt: reply
    for client in ("auto", "chat"):
        output = await converse(chat_for(2), engine, model="base", inference={"client": client})
        assert output.completion[0] == {"role": "assistant", "content": reply}
    assert paths(engine) == ["ids", "ids", "chat", "chat"]


async def test_reasoning_left_in_the_text_keeps_the_tool_call_and_the_branch(engine):
    engine.script = lambda prompt: f"<think>hm</think>so{CALL}"
    output = await converse(chat_for(2, tools=TOOLS), engine, model="base")
    reply = output.completion[0]
    assert (reply["content"], len(reply["tool_calls"]), len(output.branches)) == ("<think>hm</think>so", 1, 1)
    assert "reasoning_content" not in reply


@pytest.mark.parametrize("parses", [True, False])
async def test_a_renderer_reads_no_tool_call_when_no_tools_were_offered(tmp_path, parses):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: f"<think>hm</think>so{CALL}") as engine:
        if parses:
            engine.probe_reply = Sample("<think>hm", edit=show_reasoning)
        inference = {"renderer": {"name": "default", "tool-parser": "qwen3", "reasoning-parser": "think"}}
        output = await converse(chat_for(1), engine, model="base", inference=inference)
    assert paths(engine) == ["ids"] and "tool_calls" not in output.completion[0]
    assert output.completion[0]["content"] == ("" if parses else "<think>hm</think>") + f"so{CALL}"


def show_reasoning(reply):
    reply.get("choices", [{}])[0].update(message=THOUGHT)


@pytest.mark.parametrize("how", ["always", "if told to", "an empty block", "behind the router"])
async def test_reasoning_is_taken_out_if_the_engine_takes_it_out(tmp_path, how):
    def parse(reply):
        if "message" in (choice := reply.get("choices", [{}])[0]):
            if how == "an empty block":
                choice["message"] = {"content": "Hello."}
            elif how != "if told to" or engine.tokenizer.decode(choice["prompt_token_ids"]).endswith("<think>"):
                choice["message"] = THOUGHT

    folder = write_tokenizer(tmp_path, CHATML + "{% if enable_thinking %}<think>{% endif %}")
    with TokenEngine(folder, lambda prompt: "<think>hm</think>so", "sglang") as engine:
        sample = {"if told to": "hm", "an empty block": "<think></think>Hello."}.get(how, "<think>hm")
        engine.probe_reply, engine.routed = Sample(sample, edit=parse), how == "behind the router"
        output = await converse(chat_for(1), engine, model="base")
    assert paths(engine) == ["ids"]
    assert output.completion[0] == {"role": "assistant", "content": "so", "reasoning_content": "hm"}


async def test_a_stop_token_is_in_the_ids_and_not_in_the_text(tmp_path):
    def stop_there(reply):
        choice = reply["choices"][0]
        del choice["token_ids"][-1], choice["logprobs"]["token_logprobs"][-1]
        reply["usage"]["completion_tokens"] -= 1

    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: Sample("42;", edit=stop_there)) as engine:
        sampling = {"extra_body": {"stop_token_ids": [ord(";")]}}
        output = await converse(chat_for(1), engine, model="base", sampling=sampling)
    assert (output.completion[0]["content"], output.branches[0].token_ids[-1]) == ("42", ord(";"))


async def test_the_engine_is_left_to_interpret_reasoning_effort(engine):
    await converse(chat_for(1), engine, model="base", sampling={"extra_body": {"reasoning_effort": "none"}})
    assert paths(engine) == ["chat"]


async def test_a_format_takes_chat_where_token_in_would_apply_it_to_the_reasoning(engine):
    async def agent(session):
        await session.complete([user("Hi")], None, {"response_format": {"type": "json_object"}})

    await converse(agent, engine, model="base")
    engine.probe_reply = Sample("<think>hm", edit=show_reasoning)
    await converse(agent, engine, model="base")
    assert paths(engine) == ["ids", "chat" if engine.kind == "sglang" else "ids"]


async def test_a_model_folder_that_cannot_be_looked_at_means_chat(engine):
    engine.folder = "/" + "x" * 300  # fails in `stat`, as a folder that is closed to this user does
    assert "OSError" in path_taken(await examined(engine))
    assert paths(engine) == ["chat"] * 2


async def test_a_template_that_fails_while_it_is_examined_means_chat(tmp_path):
    refusal = "{% if tools and messages | length == 1 %}{{ raise_exception('too short') }}{% endif %}"
    with TokenEngine(write_tokenizer(tmp_path, refusal + CHATML)) as engine:
        assert "too short" in path_taken(await examined(engine, None))
    assert paths(engine) == ["chat"] * 2


@contextlib.asynccontextmanager
async def connected(engine, known=None, needs=Needs(), **options):  # noqa: B008
    http = Http()
    inference = Inference(RolloutConfig.parse({"inference_url": engine.url, "model": "base", **options}), http)
    try:
        await inference.connect(known, needs)
        yield inference
    finally:
        await http.close()


async def test_a_later_worker_examines_tools_if_the_first_had_none(engine):
    async with connected(engine, needs=Needs(several_turns=True)) as first:
        assert first.endpoint.token_in == "without tools"
    async with connected(engine, first.endpoint, Needs(several_turns=True, tools=True)) as later:
        model = later.model_for(Sampling(), several_turns=True)
        assert (await model.prepare(ModelRequest("base", [user("Hi")], Sampling(), TOOLS))).is_rendered


@pytest.mark.parametrize("client", ["chat", "tokens"])
async def test_an_adapter_s_own_version_is_not_replaced_by_the_base_model_s(tmp_path, client):
    def relabel(response):
        (response.get("metadata") or response["meta_info"])["weight_versions"][0]["version"] = "1"

    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: Sample("Hi", edit=relabel), "sglang") as engine:
        async with connected(engine, inference={"client": client}) as inference:
            own = PolicyState(1, 7, salt="a")
            inference.gates.obey(PolicyState(1), {"adapter": own, "base": own})
            for model, version in (("adapter", 7), ("base", 1)):
                reply = await inference.generate(ModelRequest(model, [user("Hi")], Sampling()), TimeLimit(60))
                assert [span[0] for span in reply.versions] == [version]


async def test_an_engine_with_no_tool_parser_is_no_matter_if_we_have_one(engine):
    engine.has_tool_parser = False
    assert (await examined(engine)).warnings == ()
    assert paths(engine) == ["ids"] * 2


@pytest.mark.parametrize("client", ["auto", "chat", "tokens"])
async def test_a_template_that_drops_tools_is_warned_of(tmp_path, client):
    with TokenEngine(write_tokenizer(tmp_path, NO_TOOLS)) as engine:
        [warning] = (await examined(engine, inference={"client": client})).warnings
    assert "drops tools" in warning


def test_a_model_with_no_tokenizer_at_hand_takes_chat_and_one_log_line_says_so():
    with (
        StandIn() as engine,
        Serve("--taskset", Chat.__module__, "--inference-url", engine.url, "--workers", 2) as server,
    ):
        with Client(server.address) as client:
            assert [output.reward for output in client.rollouts([0])] == [3]
        assert server.log.count("give --inference.tokenizer") == server.log.count("no weight versions") == 1


@pytest.mark.parametrize("client", ["chat", "tokens"])
@pytest.mark.parametrize("is_sound", [True, False])
async def test_start_up_finds_what_would_spoil_training(engine, client, is_sound):
    engine.processed = engine.obeys_seeds = engine.scale_out = is_sound
    async with worker(Scored, engine.url, model="base", inference={"client": client}) as run:
        [output] = await run()
    assert output.logprobs_mode == run.endpoint.logprobs_mode == ("processed" if is_sound else "raw")
    said = " ".join(training_cautions(run.endpoint))
    assert ("logprobs are raw" in said, "seeds do nothing" in said) == (not is_sound, not is_sound)
    assert ("no weight versions" not in said) == (engine.kind == "sglang" or (is_sound and client == "tokens"))


@pytest.mark.parametrize("client", ["auto", "tokens"])
@pytest.mark.parametrize("how", [{"routed": True}, {"has_chat": False}], ids=str)
async def test_sglang_gives_ids_behind_its_router_and_with_no_tokenizer(tmp_path, client, how):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: "x" * 999, "sglang", max_model_len=300) as engine:
        vars(engine).update(how)
        async with worker(Scored, engine.url, model="base", inference={"client": client}) as run:
            [output] = await run(sampling={"extra_body": {"cache_salt": "7"}})
    assert_exact(output, engine.calls)
    assert (len(output.branches[0]), run.endpoint.max_model_len, run.endpoint.engine) == (298, 300, "sglang")
    assert engine.calls[0].body["extra_key" if engine.routed else "cache_salt"] == "7"


async def test_a_call_that_gets_no_ids_behind_the_router_is_warned_of_once(tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: "Hi", "sglang") as engine:
        engine.routed = True
        async with worker(Scored, engine.url, model="base") as run:
            with capture_logs() as logs:
                outputs = [(await run(sampling={"extra_body": {"reasoning_effort": "low"}}))[0] for _ in range(2)]
    assert [(output.reward, output.branches) for output in outputs] == [(1, [])] * 2
    assert [entry["reason"] for entry in logs if "not trained" in entry["event"]] == [
        "extra_body has 'reasoning_effort'"
    ]


async def test_the_chat_client_reads_sglang_s_weight_versions(tmp_path):
    def relabel(response):
        response["metadata"]["weight_versions"][0]["version"] = "99"

    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: Sample("Hi", edit=relabel), "sglang") as engine:
        output = await converse(chat_for(1), engine, model="base", inference={"client": "chat"})
    assert output.policy_version == 99


@pytest.mark.parametrize(("sent", "read"), [(None, "{}"), ({"a": "é"}, '{"a": "é"}')])
async def test_tool_arguments_that_are_null_or_an_object_are_read(sent, read):
    def replace_arguments(response):
        response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = sent

    with StandIn(lambda body: Say(tool_calls=[("add", {})], edit=replace_arguments)) as engine:
        output = await converse(chat_for(1, tools=TOOLS), engine)
    assert output.completion[0]["tool_calls"][0]["function"]["arguments"] == read


def test_a_model_s_own_template_needs_no_extra(tmp_path):
    script = f"""
import sys
sys.modules["renderers"] = None
from envserver.workers.config import Choice
from envserver.workers.inference.rendering import Format, Rendering, Tokenizer, pack_ids
tokenizer = Tokenizer({str(write_tokenizer(tmp_path))!r}, "")
tokenizer.name_or_path = "Qwen/Qwen3-0.6B"
ids = pack_ids(tokenizer.encode('<think>hm</think><tool_call>{{"name": "add"}}</tool_call><|im_end|>'))
reply = Rendering(tokenizer, Format(tokenizer, Choice()), {{}}).parse(ids, b"", {TOOLS})
print(reply["reasoning_content"], *reply["tool_calls"][0]["function"].values())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["hm", "add", "{}"]
