"""Teachers: other models that give their logprobs of the tokens that the policy sampled, for distillation."""

import asyncio
import math
import struct
from collections.abc import Iterable

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Branch, Rows, Turn, add_rows
from envserver.workers.config import InferenceConfig, RolloutConfig, TeacherConfig
from envserver.workers.errors import ConfigError, InferenceError, InvalidTask
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.inference.client import Inference
from envserver.workers.inference.discovery import GREETING
from envserver.workers.inference.http import Http
from envserver.workers.inference.prompt_scores import score_prompt
from envserver.workers.options import nearest


class Teacher:
    def __init__(self, name: str, own: TeacherConfig, config: RolloutConfig, http: Http) -> None:
        self._name = name
        self._tokenizer = own.tokenizer
        self._config = config
        options = InferenceConfig(api_key_var=own.api_key_var, startup_wait=config.inference.startup_wait)
        changes = {"inference_url": own.inference_url, "model": own.model, "inference": options}
        self.inference = Inference(config.model_copy(update=changes), http)

    async def connect(self, policy: Endpoint, known: Endpoint | None) -> Endpoint:
        """Find the teacher's server, and refuse it unless every id of the policy's means the same to it."""
        try:
            endpoint = await self.inference.find(known)
            if not known:
                await asyncio.to_thread(self._compare_vocabularies, policy, endpoint)
                await score_prompt(self.inference.post, endpoint, [0, 1])
        except (ConfigError, InferenceError) as error:
            raise ConfigError(f"teacher {self._name}: {error}") from error
        return endpoint

    async def annotate(self, branches: list[Branch], turns: Iterable[Turn], *, has_media: bool) -> None:
        """Add `teacher_logprobs` to the branches. They are NaN where the teacher cannot read what the policy did."""
        scores = [[] if has_media else await self._score(branch) for branch in branches]
        for turn in turns:
            if turn.branch is not None and not turn.replayed:
                known, count = scores[turn.branch][turn.start : turn.end], turn.end - turn.start
                data = struct.pack(f"<{count}f", *known, *[math.nan] * (count - len(known)))
                add_rows(branches[turn.branch], Rows("teacher_logprobs", 0, data, "<f4", [count]), turn.start)

    async def _score(self, branch: Branch) -> list[float]:
        inference, ids = self.inference, branch.token_ids.tolist()
        try:
            return await self._config.retries.model.run(lambda: score_prompt(inference.post, inference.endpoint, ids))
        except ContextOverflow:  # an error would let a long reply escape its score
            return []
        except InferenceError as error:
            raise InferenceError(f"teacher {self._name}: {error}", retryable=error.retryable) from error

    def _compare_vocabularies(self, policy: Endpoint, teacher: Endpoint) -> None:
        from envserver.workers.inference.tokenizer import Tokenizer, vocabulary

        if not policy.token_ids or not teacher.token_ids:
            raise ConfigError("both its server and the policy's have to give token ids, as vLLM and SGLang do")
        remedy = f"give --teachers.{self._name}.tokenizer its model's hub id or folder"
        name = self._tokenizer or teacher.tokenizer
        if greeting_ids := self.inference.greeting_ids:
            Tokenizer(name, remedy).check_reading(greeting_ids, GREETING[0]["content"])
        theirs = vocabulary(name, remedy)
        ours = vocabulary(self._config.inference.tokenizer or policy.tokenizer, "give --inference.tokenizer")
        for token_id, text in ours.items():
            if theirs.get(token_id) != text:
                raise ConfigError(
                    f"it has another vocabulary: id {token_id} is {text!r} to the policy, "
                    f"and {repr(theirs[token_id]) if token_id in theirs else 'nothing'} to it"
                )


class Teachers:
    def __init__(self, config: RolloutConfig, http: Http) -> None:
        self._all = {name: Teacher(name, own, config, http) for name, own in config.teachers.items()}

    async def connect(self, policy: Endpoint) -> tuple[tuple[str, Endpoint], ...]:
        """Return each teacher's name and endpoint. Those that `policy` lists have been checked by another worker."""
        known = dict(policy.teachers)
        return tuple([(name, await each.connect(policy, known.get(name))) for name, each in self._all.items()])

    def named(self, name: str) -> Teacher:
        if name not in self._all:
            raise InvalidTask(f"the server has no teacher {name!r}; {nearest(name, self._all)}", retryable=False)
        return self._all[name]

    def close(self) -> None:
        for teacher in self._all.values():
            teacher.inference.replicas.close()
