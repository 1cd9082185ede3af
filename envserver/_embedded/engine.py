"""Continuous batching, on a thread of its own: each step feeds every running generation its next tokens."""

import asyncio
import threading
from collections import deque
from pathlib import Path

import numpy as np

from envserver._embedded.generation import Generation
from envserver._embedded.llama import KVCache, Llama
from envserver._embedded.sampling import draw, process, score
from envserver._embedded.text import TextCodec
from envserver._embedded.weights import Floats, read_update

MAX_BATCH = 32
PREFILL_CHUNK = 256
KV_BYTES = 2**30


class Engine:
    def __init__(self, model: Llama, codec: TextCodec, *, processed_logprobs: bool, kv_bytes: int = KV_BYTES) -> None:
        self._model = model
        self._codec = codec
        self._processed_logprobs = processed_logprobs
        self._kv_tokens = KVCache.capacity_for(kv_bytes // model.bytes_per_token)
        self.vocab_size = model.config.vocab_size
        self.max_model_len = min(model.config.max_position_embeddings, self._kv_tokens)
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, KVCache] = {}  # oldest first
        self._spare: deque[KVCache] = deque()  # of ended generations, kept for their prefixes while there is room
        self._version = "default"
        self._stepping = threading.Lock()
        self._updating = threading.Lock()
        self._has_work = threading.Event()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self._running)

    async def complete(self, generation: Generation) -> None:
        """Fills `generation` in. Cancelling this drops it at the next step."""
        self._waiting.append(generation)
        self._has_work.set()
        await asyncio.wrap_future(generation.done)

    def update_weights(self, folder: Path, version: str) -> int:
        """Swaps in all of the folder's tensors between two steps, or none, and returns how many there were.

        It blocks. Open generations keep their tokens, and read them again with the new weights.
        """
        update = read_update(folder, self._model.weights)
        with self._updating, self._stepping:
            for name, tensor in update.items():
                self._model.weights[name][...] = tensor
            self._version = version
            self._waiting.extendleft(reversed(self._running))
            self._running.clear()
            self._spare.clear()
        return len(update)

    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self.load:
                with self._updating:  # locks are not fair: without this one, a busy engine could starve an update
                    pass
                with self._stepping:
                    self._advance()

    def _advance(self) -> None:
        try:
            self._schedule()
            if self._running:
                self._step()
        except Exception as error:
            for generation in self._running:
                if generation.done.set_running_or_notify_cancel():
                    generation.done.set_exception(error)
            self._running.clear()

    def _schedule(self) -> None:
        for generation in [generation for generation in self._running if generation.done.cancelled()]:
            self._spare.append(self._running.pop(generation))
        while self._free_tokens() < 0:  # the newest gives way, and is computed again later
            self._waiting.appendleft(self._running.popitem()[0])
        while self._waiting and self._can_admit(self._waiting[0]):
            if not (generation := self._waiting.popleft()).done.cancelled():
                self._admit(generation)
        while sum(cache.capacity for cache in self._spare) > self._free_tokens():
            self._spare.popleft()

    def _free_tokens(self) -> int:
        return self._kv_tokens - sum(KVCache.capacity_for(len(generation)) for generation in self._running)

    def _can_admit(self, newcomer: Generation) -> bool:
        # One prompt is read at a time, so that the other rollouts of that prompt find it in a cache.
        is_prefilling = any(len(generation) - len(cache.tokens) > 1 for generation, cache in self._running.items())
        fits = KVCache.capacity_for(len(newcomer)) <= self._free_tokens()
        return fits and not is_prefilling and len(self._running) < MAX_BATCH

    def _admit(self, generation: Generation) -> None:
        cache = self._running[generation] = KVCache(self._model.config)
        cache.reserve(len(generation))
        if generation.is_scoring_prompt:
            return
        known = generation.tokens[:-1]  # the last token is always fed, for its logits
        sources = [*self._running.values(), *self._spare]
        shared = [source.shared_prefix(known) for source in sources]
        source = sources[shared.index(length := max(shared))]
        cache.copy_prefix(source, length)
        generation.cached_tokens = min(length, len(generation.prompt) - 1)
        if length == len(source.tokens) and source in self._spare:
            self._spare.remove(source)

    def _step(self) -> None:
        batch = [
            (cache, generation.tokens[len(cache.tokens) :][:PREFILL_CHUNK])
            for generation, cache in self._running.items()
        ]
        last_states = {}
        for (generation, cache), hidden in zip(self._running.items(), self._model.forward(batch), strict=True):
            if generation.is_scoring_prompt:
                self._score_prompt(generation, hidden, first_position=len(cache.tokens) - len(hidden))
            if len(cache.tokens) == len(generation):
                last_states[generation] = hidden[-1]
        if last_states:
            logits = self._model.logits(np.stack(list(last_states.values())))
            for generation, row in zip(last_states, logits, strict=True):
                self._sample(generation, row)

    def _score_prompt(self, generation: Generation, hidden: Floats, first_position: int) -> None:
        del generation.prompt_scores[first_position:]  # left from before it gave way
        following = generation.prompt[first_position + 1 :]
        for logits, token in zip(self._model.logits(hidden), following, strict=False):
            generation.prompt_scores.append(score(logits, token, generation.top_prompt_logprobs or 0))

    def _sample(self, generation: Generation, raw: Floats) -> None:
        processed = process(raw, generation.sampling, generation.prompt, generation.output)
        token = draw(processed, generation.sampling, generation.generator)
        reported = processed if self._processed_logprobs else raw
        generation.versions.append(self._version)
        generation.append(score(reported, token, generation.top_logprobs), self._codec)
        if generation.finish_reason:
            self._spare.append(self._running.pop(generation))
            if generation.done.set_running_or_notify_cancel():
                generation.done.set_result(None)
