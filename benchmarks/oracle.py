"""Checks the logprobs of a saved run against an independent forward pass.

    python benchmarks/oracle.py RESULTS.jsonl [--model ID] [--tolerance GAP]

It needs torch and transformers, and nothing of envserver's. The run's logprobs must be raw: from before temperature.
A branch may also have `teacher_logprobs`, from a teacher that runs the same model.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel


def gaps(model: PreTrainedModel, branch: dict[str, list[float]]) -> torch.Tensor:
    """How far each sampled token's saved logprob is from the model's own, and its teacher's in a second column."""
    ids, mask, saved = (torch.tensor(branch[field]) for field in ("token_ids", "loss_mask", "logprobs"))
    if not len(ids) == len(mask) == len(saved):
        sys.exit(f"a branch has {len(ids)} token ids, {len(mask)} mask entries and {len(saved)} logprobs")
    sampled = mask.nonzero().flatten()
    if sampled[0] == 0:
        sys.exit("a branch starts with a sampled token, which has no prompt")
    with torch.inference_mode():
        logits = model(ids[None], logits_to_keep=sampled - 1, use_cache=False).logits[0]
    columns = [saved, torch.tensor(branch["teacher_logprobs"])] if "teacher_logprobs" in branch else [saved]
    return (logits.log_softmax(-1).gather(1, ids[sampled, None]) - torch.stack(columns, 1)[sampled]).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON object per rollout, each with its branches")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="largest gap allowed (default: %(default)s)")
    flags = parser.parse_args()

    rows = [json.loads(line) for line in flags.results.read_bytes().splitlines() if line.strip()]
    branches = [branch for row in rows for branch in row.get("branches") or []]
    if not any(any(branch["loss_mask"]) for branch in branches):
        sys.exit(f"nothing to check: {flags.results} has {len(rows)} rollouts and no sampled token")

    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    found = torch.cat([gaps(model, branch) for branch in branches if any(branch["loss_mask"])])
    print(f"rollouts        {len(rows)} ({sum(not row.get('branches') for row in rows)} without a branch)")
    print(f"branches        {len(branches)} (longest {max(len(branch['token_ids']) for branch in branches)} tokens)")
    print(f"sampled tokens  {len(found)}")
    print(f"largest gap     {found[:, 0].max():.2e}")
    print(f"mean gap        {found[:, 0].mean():.2e}")
    if found.shape[1] > 1:
        print(f"teacher's gap   largest {found[:, 1].max():.2e}, mean {found[:, 1].mean():.2e}")
    if not found.max() <= flags.tolerance:  # written so that NaN fails
        sys.exit(f"the largest gap is above the tolerance of {flags.tolerance:g}")


if __name__ == "__main__":
    main()
