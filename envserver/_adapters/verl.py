"""An agent loop for verl, which runs each sample as a rollout on an envserver."""

import functools
import importlib.util
from collections.abc import Mapping
from typing import Any

import structlog

from envserver._adapters.rows import TrainingRow, require_one_agent, require_token_ids, rows
from envserver.protocol.client import AsyncClient
from envserver.protocol.errors import EnvServerError
from envserver.protocol.messages import DEFAULT_ADDRESS
from envserver.protocol.output import RolloutOutput
from envserver.workers.errors import ConfigError
from envserver.workers.plugins import missing_extra

_CONNECT_TIMEOUT = 1800  # the server can start only once verl has printed its engines' addresses

log = structlog.get_logger()


class VerlAgentLoop:
    """Runs one of verl's samples on a server. Name it as a `_target_` in verl's `agent_loop_config_path`."""

    def __init__(
        self,
        trainer_config: Any,
        address: str = DEFAULT_ADDRESS,
        key: str | None = None,
        taskset: str | None = None,
        **_: object,
    ) -> None:
        if importlib.util.find_spec("verl") is None:
            raise missing_extra("VerlAgentLoop", "verl")
        self._config = trainer_config.config
        _refuse_unmerged_lora(self._config.actor_rollout_ref.model)
        self._limits = self._config.actor_rollout_ref.rollout
        self._client = _shared_client(address, key)
        self._taskset = taskset

    async def run(
        self,
        sampling_params: Mapping[str, Any],
        extra_info: Mapping[str, Any] | None = None,
        global_steps: int = 0,
        **_: object,
    ) -> Any:
        """Returns an `AgentLoopOutput`, or a list of them if the rollout forked. Raises if it has no reward."""
        output = await self._roll_out(sampling_params, extra_info or {})
        name = f"{output.task} example {output.example_id}"
        if output.reward is None:  # verl would have its own reward function score the wreck
            raise EnvServerError(f"{name} has no reward: {output.error}")
        branches = rows(output, self._limits.prompt_length)
        if not branches:
            raise EnvServerError(f"{name} sampled no token; it stopped at {output.stop_condition}")
        if len(branches) > 1 and not self._config.trainer.use_v1:
            raise ConfigError(f"{name} forked into {len(branches)} sequences, which needs verl's trainer.use_v1")
        version = max(0, int(global_steps) - 1)  # step 1 samples from the weights of no update
        converted = [self._convert(row, output, version) for row in branches]
        return converted if len(converted) > 1 else converted[0]

    async def _roll_out(self, sampling_params: Mapping[str, Any], extra_info: Mapping[str, Any]) -> RolloutOutput:
        if extra_info.get("example_id") is None:
            raise ConfigError("each row of verl's data needs extra_info.example_id, the id of a task on the server")
        sampling = {name: value for name, value in sampling_params.items() if name != "logprobs"}
        [output] = [
            output
            async for output in self._client.rollouts(
                [extra_info["example_id"]],
                taskset=extra_info.get("taskset") or self._taskset,
                sampling={"max_tokens": self._limits.response_length} | sampling,
            )
        ]
        if len(output.rewards) > 1:
            require_one_agent(await self._client.info(), output.task)
        if not output.branches:
            require_token_ids(await self._client.info())
        return output

    def _convert(self, row: TrainingRow, output: RolloutOutput, version: int) -> Any:
        from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

        room = self._limits.response_length
        if untrained := sum(row.mask[room:]):
            log.warning("sampled tokens past response_length are not trained", tokens=untrained, response_length=room)
        return AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.completion_ids[:room],
            response_mask=row.mask[:room],
            response_logprobs=row.logprobs[:room],
            reward_score=output.reward,
            num_turns=2 * len(output.trajectory),  # verl counts both sides
            metrics={"generate_sequences": output.timing.model, "compute_score": output.timing.score},
            extra_fields={"min_global_steps": version, "max_global_steps": version, "reward_extra_info": {}},
        )


def _refuse_unmerged_lora(model: Mapping[str, Any]) -> None:
    """verl attaches such an adapter inside its own `generate()`, and its engines' HTTP routes serve the base model."""
    lora = model.get("lora") or {}
    if (model.get("lora_rank") or lora.get("rank")) and not lora.get("merge"):
        raise ConfigError(
            "with an unmerged LoRA, every rollout would be sampled from the frozen base model: "
            "set actor_rollout_ref.model.lora.merge=True"
        )


@functools.cache
def _shared_client(address: str, key: str | None) -> AsyncClient:
    return AsyncClient(address, key=key, connect_timeout=_CONNECT_TIMEOUT)
