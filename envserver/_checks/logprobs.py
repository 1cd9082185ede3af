"""Scores a saved run's sampled tokens again on the engine, and measures the gap."""

import asyncio
from itertools import islice
from pathlib import Path
from statistics import fmean

from msgspec import Struct

from envserver._checks.endpoint import Finding
from envserver._evaluation.saved_run import SavedBranch, read_metadata, read_rows
from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.inference.client import Inference
from envserver.workers.inference.prompt_scores import score_prompt

_AT_ONCE = 8
_SHAPING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class _Row(Struct):
    rollout_id: str
    prompt: list[Message] = []
    completion: list[Message] = []
    branches: list[SavedBranch] = []

    def __post_init__(self) -> None:
        if any(branch.loss_mask[:1] == [1] for branch in self.branches):
            raise ValueError("a first token has no context, so it cannot have been sampled")

    @property
    def has_media(self) -> bool:
        """Ids alone do not bring an image back."""
        contents = [message.get("content") for message in self.prompt + self.completion]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


class LogprobCheck:
    """Compares the logprobs that a run saved with those that the engine gives for the same tokens."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.metadata = read_metadata(folder)
        self._rows = islice(read_rows(folder, _Row), None if limit < 0 else limit)
        self._gaps: list[tuple[str, list[float]]] = []
        self._damaged = self._with_media = 0

    async def compare(self, inference: Inference, tolerance: float) -> Finding:
        sampling, neutral = self.metadata.settings.get("sampling", {}), Sampling()
        shaped = [name for name in _SHAPING if sampling.get(name) not in (None, getattr(neutral, name))]
        if shaped and inference.endpoint.logprobs_mode != "raw":
            reason = f"its logprobs are from after {', '.join(shaped)}, and an engine scores a prompt before them"
            return Finding("warn", "saved run", f"not compared: {reason}")
        outcomes = await asyncio.gather(*(self._work(inference) for _ in range(_AT_ONCE)), return_exceptions=True)
        for error in filter(None, outcomes):
            if not isinstance(error, InferenceError | ContextOverflow):
                raise error
            return Finding("FAIL", "saved run", f"the engine did not score it: {error}")
        return self._verdict(tolerance)

    async def _work(self, inference: Inference) -> None:
        for _, row in self._rows:
            if row is None:
                self._damaged += 1
            elif row.has_media:
                self._with_media += 1
            else:
                for branch in row.branches:
                    if gaps := await _gaps(inference, branch):
                        self._gaps.append((row.rollout_id, gaps))

    def _verdict(self, tolerance: float) -> Finding:
        counts = {"damaged lines": self._damaged, "rollouts with images": self._with_media}
        left_out = "".join(f"; {what} left out: {count}" for what, count in counts.items() if count)
        if not self._gaps:
            return Finding("FAIL", "saved run", f"it has no sampled token to score{left_out}")
        every = [gap for _, gaps in self._gaps for gap in gaps]
        worst, rollout_id = max((fmean(gaps), rollout_id) for rollout_id, gaps in self._gaps)
        detail = (
            f"{len(every):,} tokens in {len(self._gaps):,} branches: mean gap {fmean(every):.1e}, "
            f"largest {max(every):.1e}; worst branch's mean {worst:.1e}, in rollout {rollout_id}{left_out}"
        )
        return Finding("FAIL" if worst > tolerance else "warn" if left_out else "ok", "saved run", detail)


async def _gaps(inference: Inference, branch: SavedBranch) -> list[float]:
    scores = await score_prompt(inference.post, inference.endpoint, branch.token_ids)
    rows = zip(scores, branch.logprobs, branch.loss_mask, strict=False)
    return [abs(score - saved) for score, saved, is_sampled in rows if is_sampled]
