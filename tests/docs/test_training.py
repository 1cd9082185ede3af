"""The manual's trainers, against a real server."""

import itertools
import json
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import msgpack
import numpy
import pytest
import yaml

import envserver
from tests.docs.manual import BLOCKS, ENGINE, SERVER, commands, example, swap
from tests.docs.reader import add_up, evaluate, execute, serving
from tests.e2e.wire_client import WireClient
from tests.support.engine import END, StandIn
from tests.support.token_engine import BASE, TokenEngine, routing, write_tokenizer


@pytest.fixture(scope="module")
def served(gsm8k_file):
    with StandIn() as engine:
        [serve] = commands(swap(example("client.md", "envserver serve"), {ENGINE: engine.url}))
        with serving([*serve, "--taskset.data", gsm8k_file]) as server:
            yield engine, server.address


@pytest.fixture
def engine(served):
    served[0].script = add_up
    return served[0]


@pytest.fixture
def address(served, engine):
    return served[1]


def pretend_installed(monkeypatch, name, **members):
    """TRL and verl need torch. tests/envserver/adapters has opt-in tests with the real ones."""
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **members))


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if block.language == "python run"], ids=lambda block: block.page
)
def test_a_block_fenced_as_python_run_runs(block, address):
    execute(block.text.replace(SERVER, address))


def test_the_first_loops_print_each_rollout(address, capsys):
    execute(swap(example("README.md", "import Client"), {SERVER: address}))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["1.0"] * 64 * 8

    execute(swap(example("client.md", "client.rollouts("), {SERVER: address}))
    tasksets, *lines = capsys.readouterr().out.splitlines()
    assert "size=1319" in tasksets
    assert sorted(line.split()[:2] for line in lines) == sorted([[str(number), "1.0"] for number in range(16)] * 8)


def test_the_loop_over_batches_takes_three_steps(address, engine):
    is_right = itertools.cycle([True, False, False])
    engine.script = lambda body: add_up(body) if next(is_right) else "I do not know."
    names = execute(swap(example("client.md", "client.batches("), {SERVER: address}))
    assert json.loads(json.dumps(names["checkpoint"]))["step"] == 3
    assert [len(group) for group in names["batch"]] == [8] * 4
    advantages, mask = names["token_advantages"], names["arrays"].loss_mask
    assert advantages.shape[1] == 4096
    assert advantages[mask == 1].any()
    assert not advantages[mask == 0].any()


def test_an_evaluation_shares_the_server(address):
    *_on_their_own, command = commands(
        swap(example("evaluating.md", "--server"), {SERVER: address, "eval test": "eval gsm8k"})
    )
    summary = evaluate(command)
    assert (summary["rollouts"], summary["metric correct"]) == ("200 (200 scored)", "1.000")


def test_the_envelope_asks_for_two_rollouts(address):
    version, header, payload = json.loads(example("wire.md", "envserver/1"))
    with WireClient(address) as client:
        client.socket.send_multipart([version.encode(), msgpack.packb(header), msgpack.packb(payload)])
        result = client.until(lambda: client.latest.get("result"))
    assert [(output["rollout_id"], output["answer"]) for output in result["rollouts"]] == [("a1-0", "8"), ("a1-1", "8")]
    assert [output["reward"] for output in result["rollouts"]] == [1, 1]


def test_the_tokens_of_each_turn_and_their_experts(tmp_path):
    replies = iter(['<tool_call>{"name": "look_up", "arguments": {"term": "a"}}</tool_call>', "123456"])
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: next(replies), expert_layers=3) as engine:
        [serve] = commands(swap(example("engines.md", "serve --taskset glossary"), {ENGINE: engine.url}))
        with (
            serving([*serve, "--inference.routed-experts", "--model", BASE]) as server,
            envserver.Client(server.address) as client,
        ):
            [out] = client.rollouts([0])

    loop = example("tokens.md", "for turn in out.trajectory") + "    seen.append((list(read), list(sampled)))"
    [first, second], [branch] = engine.calls, out.branches
    assert execute(loop, out=out, seen=[])["seen"] == [(call.prompt_ids, call.token_ids) for call in (first, second)]
    rows = execute(example("engines.md", "branch.routed_experts"), branch=branch, numpy=numpy)["rows"]
    assert rows.tolist() == routing(second.prompt_ids + second.token_ids, 3).tolist()


def test_trl_gets_tokens_and_rewards(address, monkeypatch):
    rewards = []

    def config(use_vllm, vllm_mode):
        sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
        unset = dict.fromkeys(("max_completion_length", "generation_kwargs", "chat_template_kwargs"))
        return SimpleNamespace(use_vllm=use_vllm, vllm_mode=vllm_mode, **sampling, **unset)

    def trainer(model, args, train_dataset, rollout_func, reward_funcs):
        def train():
            batch = rollout_func([train_dataset[17]["prompt"]] * 2, itself)
            rewards.extend(reward_funcs(**batch, log_metric=lambda name, value: None))
            assert batch["completion_ids"] == [[*b"18", END]] * 2

        itself = SimpleNamespace(args=args, train=train, num_generations=2, state=SimpleNamespace(global_step=0))
        itself.model, itself.processing_class = SimpleNamespace(training=True), SimpleNamespace(eos_token_id=END)
        return itself

    pretend_installed(monkeypatch, "trl", GRPOConfig=config, GRPOTrainer=trainer)
    execute(
        swap(example("trainer-adapters.md", "GRPOTrainer("), {SERVER: address, '"train"': '"gsm8k"'})
    ).clear()  # which closes its client
    assert rewards == [1, 1]


async def test_verls_loop_runs_the_task_that_a_row_names(address, monkeypatch):
    pretend_installed(monkeypatch, "verl")
    pretend_installed(monkeypatch, "verl.experimental.agent_loop.agent_loop", AgentLoopOutput=SimpleNamespace)
    limits = SimpleNamespace(rollout=SimpleNamespace(prompt_length=512, response_length=512), model={})
    [entry] = yaml.safe_load(swap(example("trainer-adapters.md", "_target_"), {SERVER: address}))
    loop = pkgutil.resolve_name(entry.pop("_target_"))(
        SimpleNamespace(config=SimpleNamespace(actor_rollout_ref=limits)), **entry
    )
    output = await loop.run({}, **json.loads(swap(example("trainer-adapters.md", "extra_info"), {"train": "gsm8k"})))
    assert (output.response_ids, output.reward_score) == ([*b"18", END], 1)
