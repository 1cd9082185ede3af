"""A rollout function for slime, and the reward normalisation that goes with it.

It is not a custom generate function, since slime would put a rollout with no reward into its group's baseline.
"""

import asyncio
import copy
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import structlog

from envserver._adapters.rows import require_token_ids, rows
from envserver.protocol.client import AsyncClient
from envserver.protocol.errors import EnvServerError
from envserver.protocol.messages import DEFAULT_ADDRESS
from envserver.protocol.output import RolloutOutput
from envserver.workers.errors import ConfigError

_CONNECT_TIMEOUT = 1800  # the server can start only once slime's router is up
_MOST_FAILED_GROUPS = 10
"""In a row, for one place in a batch."""
_CENTRED = ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")

log = structlog.get_logger()


def slime_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """Return one step's groups of `Sample`s, or an evaluation. Name it in slime's `--rollout-function-path`."""

    async def run() -> Any:
        address, key = getattr(args, "envserver_address", DEFAULT_ADDRESS), getattr(args, "envserver_key", None)
        async with AsyncClient(address, key=key, connect_timeout=_CONNECT_TIMEOUT) as client:
            require_token_ids(await client.info())
            if evaluation:
                return {each.name: await _evaluate(client, args, each) for each in args.eval_datasets}
            _refuse_what_cannot_work(args)
            groups = await asyncio.gather(*(_group(client, args, data_source) for _ in range(args.rollout_batch_size)))
            return sorted(groups, key=lambda group: group[0].index)

    return asyncio.run(run())


def slime_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Normalise rewards by group and agent, counting a rollout once. For `--custom-reward-post-process-path`.

    slime's own finds groups by their size, and takes the whole batch as one group once any rollout has two branches.
    """
    raw = [sample.reward for sample in samples]
    if args.advantage_estimator not in _CENTRED or not args.rewards_normalization:
        return raw, raw
    keys = [(sample.group_index, sample.metadata["agent"].partition("#")[0]) for sample in samples]
    groups: dict[object, dict[object, float]] = defaultdict(dict)
    for key, sample in zip(keys, samples, strict=True):
        groups[key][sample.rollout_id, sample.metadata["agent"]] = sample.reward
    divides = args.grpo_std_normalization and args.advantage_estimator != "reinforce_plus_plus_baseline"
    means = {key: statistics.fmean(group.values()) for key, group in groups.items()}
    scales = {
        key: statistics.stdev(group.values()) + 1e-6 if divides and len(group) > 1 else 1
        for key, group in groups.items()
    }
    return raw, [(reward - means[key]) / scales[key] for key, reward in zip(keys, raw, strict=True)]


def _refuse_what_cannot_work(args: Any) -> None:
    for is_set, flag, lack in [
        (args.rollout_top_p != 1, "--rollout-top-p", "the set of tokens that each was sampled from"),
        (args.use_rollout_routing_replay, "--use-rollout-routing-replay", "routed experts"),
        (args.rollout_stop_token_ids, "--rollout-stop-token-ids", "a way to stop on ids"),
        (args.reward_key, "--reward-key", "rewards by key"),
    ]:
        if is_set:
            raise ConfigError(f"slime's {flag} needs {lack}, which this adapter lacks")


async def _group(client: AsyncClient, args: Any, data_source: Any) -> list[Any]:
    """Roll out rows of slime's data until one gives a whole, scored group that slime's filter keeps."""
    sampling = {
        "temperature": args.rollout_temperature,
        "top_k": args.rollout_top_k,
        "max_tokens": args.rollout_max_response_len,
        "stop": args.rollout_stop,
    }
    failures = 0
    while True:
        [blanks] = data_source.get_samples(1)
        task = blanks[0].metadata or {}
        if task.get("example_id") is None:
            raise ConfigError("each row of slime's data needs metadata.example_id, the id of a task on the server")
        taskset = task.get("taskset") or getattr(args, "envserver_taskset", None)
        asked = client.groups([task["example_id"]], len(blanks), taskset=taskset, sampling=sampling)
        [outputs] = [group async for group in asked]
        if failed := [output for output in outputs if output.reward is None or not rows(output)]:
            reason = f"{failed[0].task} example {failed[0].example_id}: {failed[0].error or 'no token was sampled'}"
            if (failures := failures + 1) == _MOST_FAILED_GROUPS:
                raise EnvServerError(f"{failures} groups in a row had a rollout with no reward; the last was {reason}")
            log.warning("a group with an unscored rollout is replaced", reason=reason)
            continue
        failures = 0
        samples = [sample for pair in zip(blanks, outputs, strict=True) for sample in _samples(*pair)]
        if len(samples) > len(blanks) and not args.custom_reward_post_process_path:
            raise ConfigError(
                "a rollout has several branches: set --custom-reward-post-process-path envserver.slime_rewards"
            )
        if _passes_filter(args, samples):
            return samples


def _passes_filter(args: Any, samples: list[Any]) -> bool:
    if not args.dynamic_sampling_filter_path:
        return True
    from slime.rollout.filter_hub.base_types import call_dynamic_filter
    from slime.utils.misc import load_function

    return bool(call_dynamic_filter(load_function(args.dynamic_sampling_filter_path), args, samples).keep)


def _samples(blank: Any, output: RolloutOutput) -> list[Any]:
    """Fill in a copy of slime's sample for each branch that sampled anything."""
    samples = []
    for branch, row in zip((each for each in output.branches if 1 in each.loss_mask), rows(output), strict=True):
        sample = copy.deepcopy(blank)
        sample.rollout_id = blank.index
        sample.tokens, sample.response_length = row.prompt_ids + row.completion_ids, len(row.completion_ids)
        sample.loss_mask, sample.rollout_log_probs = row.mask, row.logprobs
        sample.response = "\n".join(said["content"] for said in output.completion if said["role"] == "assistant")
        sample.reward = branch.reward
        sample.status = blank.Status.TRUNCATED if output.is_truncated else blank.Status.COMPLETED
        sample.metadata = (blank.metadata or {}) | {"agent": branch.agent, "metrics": output.metrics}
        samples.append(sample)
    return samples


async def _evaluate(client: AsyncClient, args: Any, dataset: Any) -> dict[str, list[Any]]:
    """Roll out every task of the taskset that has the data set's name."""
    tasksets = (await client.info()).tasksets
    if dataset.name not in tasksets:
        raise ConfigError(f"slime evaluates on {dataset.name!r}, and the server has only {', '.join(tasksets)}")
    chosen = {name: getattr(dataset, name) for name in ("temperature", "top_p", "top_k")}
    chosen |= {"max_tokens": dataset.max_response_len, "stop": dataset.stop or args.rollout_stop}
    asked = client.rollouts(
        range(tasksets[dataset.name].size),
        dataset.n_samples_per_eval_prompt,
        taskset=dataset.name,
        sampling={name: value for name, value in chosen.items() if value is not None},
    )
    outputs = sorted([output async for output in asked], key=lambda output: output.example_id)
    scored = [output for output in outputs if output.reward is not None]
    if not scored:
        raise EnvServerError(
            f"no rollout of {dataset.name} was scored: {outputs[0].error if outputs else 'it is empty'}"
        )
    if len(scored) < len(outputs):
        log.warning("unscored rollouts are left out of an evaluation", count=len(outputs) - len(scored))
    return {"rewards": [output.reward for output in scored], "truncated": [output.is_truncated for output in scored]}
