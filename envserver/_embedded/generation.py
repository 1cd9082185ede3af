"""One request's progress: what it has sampled, and whether it has ended."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from envserver._embedded.sampling import SamplingParams, Scored
from envserver._embedded.text import TextCodec


@dataclass(eq=False)
class Generation:
    prompt: list[int]
    sampling: SamplingParams
    max_tokens: int
    top_logprobs: int = 0
    top_prompt_logprobs: int | None = None  # None leaves the prompt unscored

    output: list[int] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)  # of the weights that sampled each token
    prompt_scores: list[Scored] = field(default_factory=list)  # from the prompt's second token on
    cached_tokens: int = 0
    text: str = ""
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: int | str | None = None
    done: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.generator = self.sampling.generator()
        stop = self.sampling.stop
        self._stop_strings = [text for text in ([stop] if isinstance(stop, str) else stop) if text]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def is_scoring_prompt(self) -> bool:
        return self.top_prompt_logprobs is not None and len(self.prompt_scores) < len(self.prompt) - 1

    def append(self, scored: Scored, codec: TextCodec) -> None:
        """Adds a sampled token. A stop token or string is left out of the text, but stays in the ids and logprobs."""
        sampling, token = self.sampling, scored.token
        self.output.append(token)
        self.scores.append(scored)
        is_end = token in codec.end_tokens and not sampling.ignore_eos
        if is_end or token in sampling.stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", None if is_end else token
            shown = self.output if sampling.include_stop_str_in_output else self.output[:-1]
            self.text = codec.decode(shown, sampling.skip_special_tokens)
            return
        if len(self.output) == self.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason or self._stop_strings:
            self.text = codec.decode(self.output, sampling.skip_special_tokens)
        if found := [(self.text.find(stop), stop) for stop in self._stop_strings if stop in self.text]:
            start, stop = min(found)
            self.finish_reason, self.stop_reason = "stop", stop
            self.text = self.text[:start] + (stop if sampling.include_stop_str_in_output else "")
