"""verl's own workers, configuration and output classes. Ray and verl's queue are inert here, so neither can start."""

import asyncio
import importlib.abc
import importlib.machinery
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from envserver import ConfigError, VerlAgentLoop
from tests.support.embedded import write_tiny_model

pytestmark = pytest.mark.trainers


class Inert(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        is_inert = name.partition(".")[0] in ("ray", "transfer_queue")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_inert else None

    def exec_module(self, module):
        anything = mock.MagicMock()
        module.__getattr__ = lambda name: getattr(anything, name)
        module.remote = lambda target=None, **options: target or (lambda target: target)


@pytest.fixture(scope="module")
def verl():
    assert "ray" not in sys.modules
    with mock.patch.object(sys, "meta_path", [Inert(), *sys.meta_path]):
        import verl

        yield verl


@pytest.fixture
def config(verl, address, tmp_path):
    import hydra

    write_tiny_model(tmp_path, {"intermediate_size": 16, "architectures": ["LlamaForCausalLM"]})
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t2", "pad_token": "t0"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    loops = [{"name": "envserver", "_target_": "envserver.VerlAgentLoop", "address": address, "taskset": "talks"}]
    (tmp_path / "loops.yaml").write_text(json.dumps(loops))
    rollout = {"name": "vllm", "n": 2, "prompt_length": 64, "response_length": 64}
    rollout |= {"agent.agent_loop_config_path": tmp_path / "loops.yaml", "agent.default_agent_loop": "envserver"}
    overrides = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return hydra.compose("ppo_trainer", [*overrides, f"actor_rollout_ref.model.path={tmp_path}"])


def columns(example_ids):
    return {
        "raw_prompt": [[{"role": "user", "content": "unused"}] for _ in example_ids],
        "extra_info": [{"example_id": example_id} for example_id in example_ids],
    }


async def test_the_padding_worker_makes_an_exact_batch(verl, config, engine):
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    data = {name: np.fromiter(values, object) for name, values in columns([1]).items()}
    batch = (await AgentLoopWorker(config, None).generate_sequences(verl.DataProto(non_tensor_batch=data))).batch[0]
    first, second = engine.calls
    trained = batch["response_mask"].bool()
    assert batch["input_ids"][batch["attention_mask"].bool()].tolist() == second.prompt_ids + second.token_ids
    assert batch["responses"][trained].tolist() == first.token_ids + second.token_ids
    assert batch["rollout_log_probs"][trained].tolist() == pytest.approx(first.logprobs + second.logprobs)
    assert batch["rm_scores"][trained][-1] == batch["rm_scores"].sum() == 106


def test_its_own_config_is_refused_with_an_unmerged_lora(config, address):
    config.actor_rollout_ref.model.lora_rank = 8
    with pytest.raises(ConfigError, match="frozen base model"):
        VerlAgentLoop(mock.Mock(config=config), address)
    config.actor_rollout_ref.model.lora.merge = True
    VerlAgentLoop(mock.Mock(config=config), address)


async def test_the_v1_worker_queues_every_branch_and_no_unscored_rollout(config, engine):
    from verl.trainer.ppo.v1 import agent_loop_tq
    from verl.utils.tensordict_utils import get_tensordict

    data = columns([1, 2, 3]) | {"uid": ["plain", "forked", "unscored"], "index": [0, 1, 2]}
    with mock.patch.object(agent_loop_tq, "tq", mock.AsyncMock(init=mock.Mock())) as queue:
        worker = agent_loop_tq.AgentLoopWorkerTQ(config, None)
        await worker.generate_sequences(get_tensordict(data, {"global_steps": 5}))
        await asyncio.gather(*worker.background_tasks)

    statuses = {call.kwargs["key"]: call.kwargs["tag"]["status"] for call in queue.async_kv_put.call_args_list}
    assert statuses == {"plain": "finished", "forked": "finished", "unscored": "failure"}
    puts = [call.kwargs for call in queue.async_kv_batch_put.call_args_list]
    rewards = {key: put["fields"]["rm_scores"][i].sum() for put in puts for i, key in enumerate(put["keys"])}
    assert rewards == {f"plain_{n}_0": 106 for n in (0, 1)} | {f"forked_{n}_{i}": 206 for n in (0, 1) for i in (0, 1)}
    assert {tag["min_global_steps"] for put in puts for tag in put["tags"]} == {4}
    engines = [call.prompt_ids + call.token_ids for call in engine.calls]
    assert all(ids.tolist() in engines for put in puts for ids in put["fields"]["input_ids"].unbind())
