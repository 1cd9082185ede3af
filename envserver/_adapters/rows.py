"""A branch as the prompt and the completion that trainers ask for."""

from dataclasses import dataclass

from envserver.protocol.errors import EnvServerError
from envserver.protocol.messages import ServerInfo
from envserver.protocol.output import Branch, RolloutOutput


@dataclass(frozen=True)
class TrainingRow:
    prompt_ids: list[int]
    completion_ids: list[int]
    """Up to the last sampled token, with what the environment said between the turns."""
    mask: list[int]
    logprobs: list[float]


def rows(output: RolloutOutput, max_prompt: int | None = None) -> list[TrainingRow]:
    """Returns a row for each branch that sampled anything.

    Prompt tokens past `max_prompt` move to the start of the completion, masked.
    """
    return [_row(branch, max_prompt or len(branch)) for branch in output.branches if 1 in branch.loss_mask]


def require_one_agent(info: ServerInfo, taskset: str) -> None:
    """Refuses a taskset with several agents, for a trainer that takes one reward from a rollout."""
    if taskset in info.tasksets and "agents" in info.tasksets[taskset].needs:
        raise EnvServerError(
            f"{taskset} gives each of its agents a reward, and this trainer takes one for a whole rollout; "
            "train on each branch's own reward, through Client and to_arrays"
        )


def require_token_ids(info: ServerInfo) -> None:
    if not info.endpoint.token_ids:
        raise EnvServerError("the server's inference endpoint gives no token ids, so its rollouts cannot be trained on")


def _row(branch: Branch, max_prompt: int) -> TrainingRow:
    mask = bytes(branch.loss_mask)
    start, end = min(mask.index(1), max_prompt), mask.rindex(1) + 1
    ids = branch.token_ids.tolist()
    return TrainingRow(ids[:start], ids[start:end], list(mask[start:end]), list(branch.logprobs[start:end]))
