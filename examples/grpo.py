"""GRPO in plain PyTorch, on a CPU. From the repository's root, with torch and transformers installed:

envserver model &
envserver serve --config examples/animals.toml &
python examples/grpo.py
"""

import argparse
import json
import random
import statistics
import tempfile
import urllib.request

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from envserver import Client, RolloutOutput, to_arrays

SAMPLING = {"temperature": 1.0, "max_tokens": 1}
TASKS_PER_STEP = 16
GROUP_SIZE = 8
TRAINED_LAYERS = 8
LEARNING_RATE = 5e-5

Groups = list[list[RolloutOutput]]


def main() -> None:
    flags = parse_flags(steps=40)
    random.seed(flags.seed)
    with Client(flags.server, connect_timeout=600) as client:
        info = client.info()
        model = load_policy(info.endpoint.model)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
        for step in range(flags.steps + 1):
            send_weights(model, step, flags.model_url)
            client.set_policy_version(step)
            if step % 10 == 0 or step == flags.steps:
                evaluate(client, step)
            if step < flags.steps:
                examples = random.sample(range(info.tasksets["train"].size), TASKS_PER_STEP)
                update(model, optimizer, scored_groups(client, "train", examples, GROUP_SIZE), step)


def update(model: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: Groups, step: int) -> None:
    rollouts = [rollout for group in groups for rollout in group]
    batch = to_arrays(rollouts)
    sampled = batch.loss_mask
    logprobs = sampled_logprobs(model, torch.from_numpy(batch.token_ids), torch.from_numpy(sampled))
    gap = (logprobs.detach() - torch.from_numpy(batch.logprobs[sampled])).abs().max().item()
    if not gap < 1e-3 or (batch.policy_versions[sampled] != step).any():
        raise SystemExit(f"these rollouts are not from the trainer's weights: logprobs differ by {gap:.1e}")

    advantages = torch.cat([group_advantages(group) for group in groups])[batch.rollout[sampled]]
    (-(advantages * logprobs).mean()).backward()  # one update for each batch, so there is no ratio to clip
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    reward = statistics.fmean(rollout.reward for rollout in rollouts)
    print(f"step {step:3}  train reward    {reward:.3f}  largest logprob gap {gap:.1e}", flush=True)


def group_advantages(group: list[RolloutOutput]) -> torch.Tensor:
    rewards = torch.tensor([rollout.reward for rollout in group])
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)


def sampled_logprobs(model: torch.nn.Module, ids: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
    # Rollouts that differ only in their last token share a forward pass.
    contexts, rows = ids[:, :-1].unique(dim=0, return_inverse=True)
    hidden = model.model(contexts, use_cache=False).last_hidden_state[rows][sampled[:, 1:]]
    return -torch.nn.functional.cross_entropy(model.lm_head(hidden), ids[sampled], reduction="none")


def evaluate(client: Client, step: int) -> None:
    groups = scored_groups(client, "held-out", list(range(client.info().tasksets["held-out"].size)), n=4)
    means = [statistics.fmean(rollout.reward for rollout in group) for group in groups]
    error = statistics.stdev(means) / len(means) ** 0.5  # over tasks: the rollouts of one are not independent
    print(f"step {step:3}  held-out reward {statistics.fmean(means):.3f} ± {error:.3f}", flush=True)


def scored_groups(client: Client, taskset: str, examples: list[int], n: int) -> Groups:
    """A rollout with no reward met a fault that was not the policy's, so it is left out, and not counted as 0."""
    groups = client.groups(examples, n, taskset=taskset, sampling=SAMPLING)
    return [scored for group in groups if (scored := [rollout for rollout in group if rollout.reward is not None])]


def load_policy(name: str) -> torch.nn.Module:
    """In float32, as the embedded model runs it. Only the top layers learn, which saves most of the backward pass."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    return model


def send_weights(model: torch.nn.Module, version: int, model_url: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        save_file(trained, f"{folder}/model.safetensors")
        body = json.dumps({"model_path": folder, "weight_version": str(version)}).encode()
        url = model_url.removesuffix("/v1") + "/update_weights_from_disk"
        urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})).close()


def parse_flags(steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--server", default="tcp://127.0.0.1:5000", help="of `envserver serve`")
    parser.add_argument("--model-url", default="http://127.0.0.1:8000/v1", help="of `envserver model`, or of SGLang")
    parser.add_argument("--steps", type=int, default=steps, help="weight updates")
    parser.add_argument("--seed", type=int, default=0, help="chooses the training tasks")
    return parser.parse_args()


if __name__ == "__main__":
    main()
