"""The adapter against a real server, with plain data in the trainer's place. test_real_trl.py has the real one."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from envserver import Client, ConfigError, EnvServerError, TRLAdapter
from tests.support.engine import END, StandIn, decode
from tests.support.server import Serve


@pytest.fixture
def client(address, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(__spec__=ModuleSpec("trl", None)))
    with Client(address) as client:
        yield client


def trainer(step=0, **changes):
    args = {"temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    args |= {"max_completion_length": 50, "generation_kwargs": None, "chat_template_kwargs": None}
    return SimpleNamespace(
        args=SimpleNamespace(**args | {"use_vllm": True, "vllm_mode": "server"} | changes),
        state=SimpleNamespace(global_step=step),
        model=SimpleNamespace(training=True),
        num_generations=2,
        processing_class=SimpleNamespace(eos_token_id=END),
        accelerator=SimpleNamespace(wait_for_everyone=lambda: None),
    )


def test_a_row_is_the_engines_tokens_with_only_the_replies_unmasked(client, engine):
    batch = TRLAdapter(client).rollout(["talks/1"], trainer(chat_template_kwargs={"enable_thinking": False}))
    first, second = engine.calls
    between = [0] * (len(second.prompt_ids) - len(first.prompt_ids) - len(first.token_ids))
    assert batch["prompt_ids"] == [first.prompt_ids]
    assert first.prompt_ids + batch["completion_ids"][0] == second.prompt_ids + second.token_ids
    assert batch["env_mask"] == [[1] * len(first.token_ids) + between + [1] * len(second.token_ids)]
    assert batch["logprobs"][0] == pytest.approx(first.logprobs + between + second.logprobs)
    wanted = {"temperature": 0.7, "top_k": -1, "max_tokens": 50, "chat_template_kwargs": {"enable_thinking": False}}
    assert wanted.items() <= first.body.items()


def test_rows_follow_the_prompts_however_they_were_split(client, engine):
    prompts = ["talks/1", *["talks/0"] * 4, *["ranked/0"] * 2, *["talks/1"] * 2, "talks/0"]
    batch = TRLAdapter(client).rollout(prompts, trainer())
    assert batch["env_reward"] == [106, 6, 6, 6, 6, 2006, 2006, 106, 106, 6]
    assert [f"t5 t1{prompt[-1]}" in decode(ids) for prompt, ids in zip(prompts, batch["prompt_ids"], strict=True)] == [
        True
    ] * 10
    assert len(engine.calls) == 20


def test_an_unscored_rollout_has_no_reward_and_no_loss(client):
    env, logged = TRLAdapter(client), {}
    batch = env.rollout(["talks/3", "talks/0"], trainer())
    assert env.reward(**batch, log_metric=logged.__setitem__) == [None, 6]
    assert (batch["completion_ids"][0], batch["env_mask"][0]) == ([END], [0])
    assert logged["envserver/unscored"] == 0.5


def test_a_fork_trains_one_whole_branch_and_counts_the_rest(client, engine):
    batch = TRLAdapter(client).rollout(["talks/2"], trainer())
    first, second = engine.calls
    assert (batch["prompt_ids"], batch["completion_ids"]) == ([first.prompt_ids], [first.token_ids])
    assert {"number": 2, "forked": 1, "untrained_tokens": len(second.token_ids)}.items() <= batch["env_metrics"][
        0
    ].items()


def test_weights_are_sent_once_a_step_before_its_rollouts(client, engine):
    sent = []
    env = TRLAdapter(client, sync_weights=lambda trainer: sent.append((trainer.state.global_step, len(engine.calls))))
    for step in (4, 4, 5):
        env.rollout(["talks/0"], trainer(step, use_vllm=False))
    assert sent == [(4, 0), (5, 4)]
    assert [call.body["cache_salt"].partition("-")[0] for call in engine.calls] == [*"444455"]


def test_the_dataset_names_every_task(client):
    assert list(TRLAdapter(client).dataset("talks")["prompt"]) == [f"talks/{number}" for number in range(4)]
    with pytest.raises(ConfigError, match="talks, ranked"):
        TRLAdapter(client).dataset()


@pytest.mark.parametrize(
    ("prompts", "changes", "cause"),
    [
        (["talks/0"], {"use_vllm": False}, "pass sync_weights"),
        (["talks/0"], {"vllm_mode": "colocate"}, "pass sync_weights"),
        (["What is 2 + 2?"], {}, r"dataset\(\)"),
        ([[{"role": "user", "content": "talks/0"}]], {}, r"dataset\(\)"),
        (["ranked/0"] * 3, {}, "scores whole groups"),
    ],
)
def test_what_would_train_wrongly_is_refused(client, engine, prompts, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        TRLAdapter(client).rollout(prompts, trainer(**changes))
    assert not engine.calls


@pytest.mark.usefixtures("client")
def test_an_endpoint_without_token_ids_is_refused():
    with (
        StandIn(token_ids=False) as engine,
        Serve("--taskset", "reverse-text", "--inference-url", engine.url) as server,
        Client(server.address) as client,
        pytest.raises(EnvServerError, match="no token ids"),
    ):
        TRLAdapter(client)


def test_a_missing_extra_gives_the_command(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ConfigError, match=r"pip install 'envserver\[trl\]'"):
        TRLAdapter(client)


def test_a_taskset_with_several_agents_is_refused(client):
    adapter = TRLAdapter(client)
    for use in (lambda: adapter.dataset("duel"), lambda: adapter.rollout(["duel/0"], trainer())):
        with pytest.raises(EnvServerError, match="gives each of its agents a reward"):
            use()
