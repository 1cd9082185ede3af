"""Rollouts and rewards for TRL's `GRPOTrainer`."""

import importlib.util
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import structlog

from envserver._adapters.rows import TrainingRow, require_one_agent, require_token_ids, rows
from envserver.protocol.client import Client
from envserver.protocol.output import RolloutOutput
from envserver.workers.errors import ConfigError
from envserver.workers.plugins import missing_extra

Trainer = Any
Example = tuple[str, int]

log = structlog.get_logger()


class TRLAdapter:
    """Gives `GRPOTrainer` its `train_dataset`, its `rollout_func` and its `reward_funcs`."""

    def __init__(self, client: Client, *, sync_weights: Callable[[Trainer], object] | None = None) -> None:
        """`sync_weights(trainer)` puts the trainer's weights on the inference server. Every process calls it.

        It is not needed with `use_vllm` in server mode, where TRL does that itself.
        """
        if importlib.util.find_spec("trl") is None:
            raise missing_extra("TRLAdapter", "trl")
        self._client = client
        self._sync_weights = sync_weights
        self._info = client.info()
        self._synced_step: int | None = None
        require_token_ids(self._info)

    def dataset(self, taskset: str | None = None) -> Any:
        """Returns a data set with a row for each task.

        TRL shows a rollout function only the prompts, so each prompt is a name, such as `gsm8k/17`.
        """
        from datasets import Dataset

        known = self._info.tasksets
        name = next(iter(known)) if taskset is None and len(known) == 1 else taskset
        if name is None or name not in known:
            raise ConfigError(f"name one of the server's tasksets: {', '.join(known)}")
        require_one_agent(self._info, name)
        return Dataset.from_dict({"prompt": [f"{name}/{example_id}" for example_id in range(known[name].size)]})

    def rollout(self, prompts: list[str], trainer: Trainer) -> dict[str, list[Any]]:
        """Returns a row for each prompt, in their order. A rollout with nothing to train on is one masked token."""
        self._sync(trainer)
        group_size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        outputs = self._run([_example(prompt) for prompt in prompts], group_size, _sampling(trainer.args))
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        blank = TrainingRow([tokenizer.eos_token_id], [tokenizer.eos_token_id], [0], [0.0])
        # TRL takes one sequence from a rollout. Joining a fork's branches would train on a context that nobody read.
        branches = [rows(output) if output.reward is not None else [] for output in outputs]
        chosen = [max(each, key=lambda row: sum(row.mask), default=blank) for each in branches]
        if failures := Counter(output.error.type for output in outputs if output.reward is None and output.error):
            log.warning("rollouts have no reward, and are left out", of=len(outputs), errors=dict(failures))
        if forked := sum(len(each) > 1 for each in branches):
            log.warning("rollouts forked, and only one branch of each is trained", forked=forked, of=len(outputs))
        return {
            "prompt_ids": [row.prompt_ids for row in chosen],
            "completion_ids": [row.completion_ids for row in chosen],
            "logprobs": [row.logprobs for row in chosen],
            "env_mask": [row.mask for row in chosen],
            "env_reward": [output.reward for output in outputs],
            "env_metrics": list(map(_metrics, outputs, branches, chosen)),
        }

    def reward(
        self,
        env_reward: list[float | None],
        env_metrics: list[dict[str, float]],
        log_metric: Callable[[str, float], None],
        **_: object,
    ) -> list[float | None]:
        """Returns each rollout's reward. TRL leaves a None out of its group's baseline, and gives it no advantage."""
        for name in {name for metrics in env_metrics for name in metrics}:
            log_metric(f"envserver/{name}", statistics.fmean(each[name] for each in env_metrics if name in each))
        return env_reward

    def _sync(self, trainer: Trainer) -> None:
        step = trainer.state.global_step
        if step == self._synced_step:
            return
        if self._sync_weights:
            self._sync_weights(trainer)
            trainer.accelerator.wait_for_everyone()
        elif not (trainer.args.use_vllm and trainer.args.vllm_mode == "server"):
            raise ConfigError(
                "nothing would give the inference server the new weights: "
                "pass sync_weights, or set use_vllm=True and vllm_mode='server'"
            )
        self._client.set_policy_version(step)
        self._synced_step = step

    def _run(self, examples: list[Example], group_size: int, sampling: dict[str, Any]) -> list[RolloutOutput]:
        groups = _groups(examples, group_size)
        calls: dict[tuple[str, int], list[int]] = defaultdict(list)
        for (taskset, example_id), n in groups:
            require_one_agent(self._info, taskset)
            if n != group_size and taskset in self._info.tasksets and self._info.tasksets[taskset].scores_groups:
                raise ConfigError(
                    f"{taskset} scores whole groups, so each process's generation batch must be a multiple of "
                    f"num_generations ({group_size})"
                )
            calls[taskset, n].append(example_id)
        done: dict[tuple[Example, int], list[list[RolloutOutput]]] = defaultdict(list)
        for (taskset, n), example_ids in calls.items():
            for group in self._client.groups(example_ids, n, taskset=taskset, sampling=sampling):
                done[(taskset, group[0].example_id), n].append(group)
        return [output for key in groups for output in done[key].pop()]


def _example(prompt: object) -> Example:
    if not (isinstance(prompt, str) and (name := re.fullmatch(r"(.+)/([0-9]+)", prompt))):
        raise ConfigError(f"the prompt {prompt!r:.60} is not a task's name: train on the adapter's dataset()")
    return name[1], int(name[2])


def _groups(examples: list[Example], size: int) -> list[tuple[Example, int]]:
    """Regroups the prompts, which TRL repeats `size` times and may then split among its processes."""
    runs = [(example, len(list(repeats))) for example, repeats in groupby(examples)]
    return [(example, min(size, count - start)) for example, count in runs for start in range(0, count, size)]


def _sampling(args: Any) -> dict[str, Any]:
    sampling = {name: getattr(args, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
    sampling |= {"top_k": args.top_k or -1, "max_tokens": args.max_completion_length}
    if args.chat_template_kwargs:
        sampling["extra_body"] = {"chat_template_kwargs": args.chat_template_kwargs}
    return {name: value for name, value in sampling.items() if value is not None} | (args.generation_kwargs or {})


def _metrics(output: RolloutOutput, branches: list[TrainingRow], chosen: TrainingRow) -> dict[str, float]:
    return output.metrics | {
        "unscored": float(output.reward is None),
        "forked": float(len(branches) > 1),
        "untrained_tokens": float(sum(sum(row.mask) for row in branches) - sum(chosen.mask)),
    }
