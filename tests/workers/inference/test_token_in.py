import asyncio
import base64
import subprocess
import sys

import numpy as np
import pytest

from envserver import ConfigError
from envserver.workers.config import RolloutConfig
from envserver.workers.inference.template import Template
from envserver.workers.inference.tokenizer import Tokenizer
from tests.support.conversations import Scored, assert_exact, chat_for, converse, harness_of, through, user
from tests.support.embedded import embedded_url  # noqa: F401
from tests.support.engine import StandIn
from tests.support.rollouts import rollout, worker
from tests.support.token_engine import CHATML, MARKERS, Sample, TokenEngine, routing, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = '<tool_call>\n{"name":"add","arguments":{"a":1}}\n</tool_call>'


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), kind=request.param) as engine:
        yield engine


async def use_a_tool(session):
    messages = [user("Hi")]
    for _ in range(3):
        reply = await session.complete(messages, TOOLS)
        [call] = reply.message["tool_calls"]
        assert (reply.finish_reason, call["function"]) == ("tool_calls", {"name": "add", "arguments": '{"a": 1}'})
        echo = {"role": "assistant", "content": reply.message["content"].strip(), "tool_calls": [call]}
        messages += [echo, {"role": "tool", "tool_call_id": call["id"], "content": "2"}]


@pytest.mark.parametrize("renderer", ["auto", "qwen3"])
async def test_the_next_prompt_starts_with_an_unusual_split_of_a_word(engine, renderer):
    engine.script = lambda prompt: [*b"the sum", *engine.tokenizer.encode(CALL)]
    assert engine.tokenizer.encode("the sum") != list(b"the sum")
    output = await converse(use_a_tool, engine, **through(engine, "tokens", renderer=renderer))
    assert_exact(output, engine.calls)
    assert len(output.branches) == 1


async def test_the_chat_client_forks_on_that_split(engine):
    engine.script = lambda prompt: list(b"the sum")
    output = await converse(chat_for(2), engine, **through(engine, "chat"))
    assert_exact(output, engine.calls)
    assert (len(output.branches), output.metrics["drifts"]) == (2, 1)


@pytest.mark.parametrize("renderer", ["auto", "qwen3"])
@pytest.mark.parametrize("max_tokens", [None, 3])
async def test_a_bridge_gives_the_ids_of_a_fresh_rendering(engine, renderer, max_tokens):
    options = through(engine, "tokens", renderer=renderer)
    output = await converse(chat_for(3, "Then the é?"), engine, sampling={"max_tokens": max_tokens}, **options)
    [branch] = output.branches
    fresh = Template(engine.tokenizer, {}).render(output.prompt + output.completion[:-1], None)
    assert branch.token_ids[: output.trajectory[-1].start].tolist() == fresh


@pytest.mark.parametrize(
    ("reply", "content"),
    [
        (" padded\n", " padded\n"),
        ("<think>hm</think>so", "so"),
        ("<think></think>so", "so"),
        ("<think>hm", ""),
        ([0xF0, 0x9F], "\ufffd"),
        ("a<|im_start|>b", "ab"),
        (list(b"a<|im_start|>b"), "a<|im_start|>b"),
        ("", ""),
    ],
)
async def test_an_unknown_model_keeps_one_branch_after_an_odd_reply(engine, reply, content):
    engine.script = lambda prompt: reply
    output = await converse(chat_for(3), engine, **through(engine, "tokens"))
    assert_exact(output, engine.calls)
    assert (len(output.branches), output.completion[0]["content"]) == (1, content)


@pytest.mark.parametrize(
    ("template", "branches"),
    [
        (CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}"), 1),
        (CHATML.replace("{{ m.content", "{% if loop.last %}Answer this: {% endif %}{{ m.content"), 3),
        ("{{ messages | length }}" + CHATML, 3),
        (CHATML.replace("<|im_end|>", "<|endoftext|>"), 3),
    ],
)
async def test_a_template_is_followed_whatever_it_does(tmp_path, template, branches):
    with TokenEngine(write_tokenizer(tmp_path, template)) as engine:
        output = await converse(chat_for(3), engine, **through(engine, "tokens"))
    assert engine.calls[-1].prompt_ids == Template(engine.tokenizer, {}).render(
        output.prompt + output.completion[:-1], None
    )
    assert len(output.branches) == branches


@pytest.mark.parametrize(
    ("template", "most_messages"),
    [
        (CHATML, 5),
        (CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}"), 15),
        (CHATML.replace("{{ m.role }}", "{{ m.role }}{{ '!' if m.role == 'user' and loop.index > 8 }}"), 15),
        (CHATML.replace("{{ m.content", "{{ messages[0].content if m.role == 'user' }}{{ m.content"), 5),
    ],
    ids=["plain", "numbers the turns", "changes after 8 messages", "repeats the opening"],
)
async def test_a_template_reads_only_the_last_turns_unless_earlier_ones_matter(
    tmp_path, monkeypatch, template, most_messages
):
    def spy(self, messages, variables):
        if self is not engine.tokenizer and messages[0]["content"] == "Hi":
            lengths.append(len(messages))
        return chat_text(self, messages, variables)

    lengths, chat_text = [], Tokenizer.chat_text
    with TokenEngine(write_tokenizer(tmp_path, template)) as engine:
        monkeypatch.setattr(Tokenizer, "chat_text", spy)
        output = await converse(chat_for(8), engine, **through(engine, "tokens"))
    whole = Template(engine.tokenizer, {}).render(output.prompt + output.completion[:-1], None)
    assert (engine.calls[-1].prompt_ids, len(output.branches), max(lengths)) == (whole, 1, most_messages)


async def test_a_template_that_drops_earlier_reasoning_when_a_user_speaks_is_followed(tmp_path):
    async def agent(session):
        messages = [user("Hi")]
        for turn in range(5):
            reply = (await session.complete(messages, TOOLS)).message
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "2"}]
            messages += [user("More.")] if turn == 3 else []

    last_user = "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% set n = namespace() %}"
    kept = "{% if m is sameas last %}{% set n.now = true %}{% endif %}"
    kept += "{{ '<think>' + m.reasoning_content + '</think>' if n.now and m.reasoning_content }}{{ m.content }}"
    replies = iter([f"<think>hm</think>{CALL}", *[CALL] * 4])  # only a turn that an excerpt leaves out has reasoning
    folder = write_tokenizer(tmp_path, last_user + CHATML.replace("{{ m.content | trim }}", kept))
    with TokenEngine(folder, lambda prompt: next(replies)) as engine:
        await converse(agent, engine, **through(engine, "tokens"))
    prompts = [engine.tokenizer.decode(call.prompt_ids) for call in engine.calls]
    assert ["<think>hm" in prompt for prompt in prompts] == [False, True, True, True, False]


async def test_a_template_that_drops_earlier_remarks_at_a_final_answer_is_followed(tmp_path):
    async def agent(session):
        messages = [user("Hi")]
        for _ in range(5):
            reply = (await session.complete(messages, TOOLS)).message
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "2"} for c in reply.get("tool_calls", ())]
            messages += [reply, *(results or [user("More.")])]

    finals = "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
    template = CHATML.replace("m.content | trim", f"'' if m.tool_calls and ({finals}) else m.content")  # as gpt-oss's
    replies = iter([f"Remark.{CALL}", CALL, CALL, "Done.", "Done."])
    with TokenEngine(write_tokenizer(tmp_path, template), lambda prompt: next(replies)) as engine:
        await converse(agent, engine, **through(engine, "tokens"))
    prompts = [engine.tokenizer.decode(call.prompt_ids) for call in engine.calls]
    assert ["Remark." in prompt for prompt in prompts] == [False, True, True, True, False]


@pytest.mark.parametrize(("options", "branches"), [({}, 2), ({"thinking-retention": "all"}, 1)])
async def test_a_renderer_takes_its_own_options(engine, options, branches):
    engine.script = lambda prompt: "<think>\nhm\n</think>\n\nso"
    output = await converse(chat_for(2), engine, **through(engine, "tokens", renderer={"name": "qwen3", **options}))
    assert output.completion[0] == {"role": "assistant", "content": "so", "reasoning_content": "hm"}
    assert len(output.branches) == branches


async def test_template_variables_reach_the_renderer(engine):
    sampling = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    await converse(chat_for(1), engine, sampling=sampling, **through(engine, "tokens", renderer="qwen3"))
    assert engine.tokenizer.decode(engine.calls[0].prompt_ids).endswith("<think>\n\n</think>\n\n")


async def test_new_tools_are_rendered_and_not_bridged_past(engine):
    async def agent(session):
        reply = await session.complete([user("Hi")])
        await session.complete([user("Hi"), reply.message, user("More.")], TOOLS)

    await converse(agent, engine, **through(engine, "tokens", renderer="qwen3"))
    assert '"add"' in engine.tokenizer.decode(engine.calls[1].prompt_ids)


async def test_a_garbled_tool_call_stays_in_the_text(engine):
    engine.script = lambda prompt: "So: <tool_call>{oops</tool_call>"
    output = await converse(chat_for(1, tools=TOOLS), engine, **through(engine, "tokens", renderer="qwen3"))
    assert output.completion == [{"role": "assistant", "content": "So:\n{oops"}]


@pytest.mark.parametrize("renderer", ["auto", "qwen3"])
@pytest.mark.parametrize(
    "value", ["9" * 5000, *("[" * depth + "]" * depth for depth in (930, 945, 960, 3000))], ids=len
)
async def test_a_tool_call_that_breaks_a_parser_does_not_escape_its_score(tmp_path, renderer, value):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: CALL.replace("1", value)) as engine:
        output = await converse(chat_for(2, tools=TOOLS), engine, **through(engine, "tokens", renderer=renderer))
    assert_exact(output, engine.calls)
    assert (output.reward, len(output.trajectory)) == (1, 2)


async def test_half_a_surrogate_pair_in_a_tool_call_can_be_sent_on(engine):
    async def agent(session):
        [call] = (await session.complete([user("Hi")], TOOLS)).message["tool_calls"]
        assert call["function"] == {"name": "\\ud800", "arguments": '{"a": "\\ud800"}'}

    engine.script = lambda prompt: CALL.replace("1", '"\\ud800"').replace("add", "\\ud800")
    assert (await converse(agent, engine, **through(engine, "tokens"))).error is None


async def test_a_stop_string_leaves_the_text_and_stays_in_the_ids(engine):
    engine.script = lambda prompt: "Act\nObservation:"
    output = await converse(chat_for(2), engine, sampling={"stop": ["", "Observation:"]}, **through(engine, "tokens"))
    assert_exact(output, engine.calls)
    assert (output.completion[0]["content"], len(output.branches)) == ("Act\n", 1)


@pytest.mark.parametrize("client", ["chat", "tokens"])
@pytest.mark.parametrize("named_by", ["server", "request"])
async def test_an_adapter_routes_the_sampling_and_the_base_model_tokenizes(engine, client, named_by):
    options = through(engine, client) | ({"model": "adapter"} if named_by == "server" else {})
    async with worker(Scored, engine.url, harness=harness_of(chat_for(2)), **options) as run:
        [output] = await run(model="adapter" if named_by == "request" else None)
    assert_exact(output, engine.calls)
    assert {call.body["lora_path" if engine.kind == "sglang" else "model"] for call in engine.calls} == {"adapter"}


async def test_sampling_is_sent_in_full(engine):
    sampling = {"temperature": 0.5, "seed": 3, "max_tokens": 9, "extra_body": {"cache_salt": "7", "min_tokens": 20}}
    await converse(chat_for(1), engine, sampling=sampling, **through(engine, "tokens"))
    body = engine.calls[0].body
    expected = {"temperature": 0.5, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "n": 1}
    expected |= {"presence_penalty": 0, "frequency_penalty": 0, "stop_token_ids": [engine.tokenizer.eos_token_id]}
    if engine.kind == "sglang":
        assert body["sampling_params"] == expected | {"sampling_seed": 3, "max_new_tokens": 9, "min_new_tokens": 9}
        assert "lora_path" not in body
    else:
        assert body.items() >= (expected | {"seed": 3, "max_tokens": 9, "min_tokens": 9}).items()
    assert body["cache_salt"] == "7"


async def test_no_maximum_means_the_room_left_and_not_the_route_s_default(engine):
    engine.script = lambda prompt: "x" * 200
    output = await converse(chat_for(1), engine, **through(engine, "tokens"))
    assert output.completion[0]["content"] == "x" * 200


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user([{"type": "image_url", "image_url": {"url": "data:"}}]), "--inference.client chat"),
        ({"role": "narrator", "content": "Later"}, "unknown role 'narrator'"),
    ],
)
@pytest.mark.parametrize("renderer", ["auto", "qwen3"])
async def test_what_cannot_be_rendered_is_an_error_and_is_not_dropped(engine, renderer, message, words):
    async def agent(session):
        reply = await session.complete([user("Hi")])
        await session.complete([user("Hi"), reply.message, message])

    output = await converse(agent, engine, **through(engine, "tokens", renderer=renderer))
    assert (output.reward, len(engine.calls)) == (None, 1)
    assert words in output.error.message


async def test_tools_that_could_not_be_parsed_are_refused(tmp_path):
    with TokenEngine(write_tokenizer(tmp_path, markers=MARKERS[:3])) as engine:
        output = await converse(chat_for(1, tools=TOOLS), engine, **through(engine, "tokens"))
    assert "--inference.renderer.tool-parser" in output.error.message


async def test_long_messages_and_lone_surrogates_are_rendered(engine):
    output = await converse(chat_for(2, "long " * 5000 + "\ud800"), engine, **through(engine, "tokens"))
    assert_exact(output, engine.calls)
    assert len(output.branches) == 1


async def test_routed_experts_cover_each_branch_and_cross_the_wire_once(engine):
    async def agent(session):
        messages = [user("Hi")]
        for _ in range(50):
            messages += [(await session.complete(messages)).message, user("More.")]
        await asyncio.gather(session.complete(messages), session.complete(messages[:3]))

    def measure(response):
        sent.append(len(base64.b64decode(response.get("meta_info", response.get("choices", [0])[0])["routed_experts"])))

    sent, engine.expert_layers, engine.script = [], 48, lambda prompt: Sample("Hello.", edit=measure)
    output = await converse(agent, engine, **through(engine, "tokens", routed_experts=True))
    assert len(output.branches) == 2
    for branch in output.branches:
        experts, expected = branch.routed_experts, routing(branch.token_ids.tolist(), 48)
        assert experts.shape == ([len(branch) - 1, 96] if engine.kind == "sglang" else [len(branch) - 1, 48, 2])
        assert np.array_equal(np.frombuffer(experts.data, experts.dtype).reshape(expected.shape), expected)
    assert sum(sent) < 1.1 * sum(len(branch.routed_experts.data) for branch in output.branches)


async def test_routed_experts_that_are_missing_or_short_are_an_error(engine):
    def shorten(response):
        holder = response.get("meta_info") or response["choices"][0]
        holder["routed_experts"] = holder["routed_experts"][:-8]

    options = through(engine, "tokens", routed_experts=True)
    assert "start the engine with them" in (await converse(chat_for(1), engine, **options)).error.message
    engine.expert_layers, engine.script = 4, lambda prompt: Sample("Hello.", edit=shorten)
    assert (await converse(chat_for(1), engine, **options)).error.type == "TokenError"


@pytest.mark.parametrize(
    ("inference", "words"),
    [
        ({"tokenizer": "/no/such/folder"}, "give --inference.tokenizer"),
        ({"renderer": "qwen4000"}, "qwen3"),
        ({"renderer": {"name": "qwen3", "colour": "red"}}, "inference.renderer.colour"),
        ({"renderer": "llama-3"}, "does not fit"),
    ],
)
async def test_what_cannot_work_is_refused_at_start_up(engine, inference, words):
    with pytest.raises(ConfigError, match=words):
        await converse(chat_for(1), engine, **through(engine, "tokens", **inference))


async def test_another_model_s_tokenizer_is_refused(engine, tmp_path_factory):
    other = write_tokenizer(tmp_path_factory.mktemp("other")) / "tokenizer.json"
    other.write_text(other.read_text().replace('"H": 72', '"H": 73').replace('"I": 73', '"I": 72'))
    with pytest.raises(ConfigError, match="is not the tokenizer"):
        await converse(chat_for(1), engine, **through(engine, "tokens", tokenizer=str(other.parent)))


async def test_a_template_other_than_the_engine_s_is_warned_of(engine, tmp_path_factory):
    other = write_tokenizer(tmp_path_factory.mktemp("other"), "Listen. " + CHATML)
    async with worker(Scored, engine.url, **through(engine, "tokens", tokenizer=str(other))) as run:
        [warning] = run.endpoint.warnings
    assert "rendered differently" in warning and "'Listen. " in warning


async def test_a_server_without_ids_is_refused():
    with StandIn(token_ids=False) as engine, pytest.raises(ConfigError, match="gives no token ids"):
        await converse(chat_for(1), engine, inference={"client": "tokens"})


def test_options_of_the_tokens_client_need_it():
    with pytest.raises(ConfigError, match=r"need --inference\.client tokens"):
        RolloutConfig.parse({"inference": {"client": "chat", "routed_experts": True}})


def test_a_tokenizer_s_saved_truncation_is_ignored(tmp_path):
    path = write_tokenizer(tmp_path) / "tokenizer.json"
    rule = '{"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},'
    path.write_text(rule + path.read_text()[1:])
    assert Tokenizer(str(tmp_path), "").encode("abcd") == list(b"abcd")


def test_the_chat_client_imports_no_renderer_or_tokenizer():
    script = "import sys, envserver.workers.running.lifecycle; "
    script += "print(*{'renderers', 'tokenizers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


async def test_a_real_model_that_renderers_does_not_know_has_one_branch(embedded_url):  # noqa: F811
    options = {"harness": harness_of(chat_for(3)), "inference": {"client": "tokens"}}
    output = await rollout(Scored, embedded_url, sampling={"max_tokens": 4, "temperature": 2, "seed": 1}, **options)
    [branch] = output.branches
    assert sum(branch.loss_mask) == sum(turn.usage.completion_tokens for turn in output.trajectory) > 3
