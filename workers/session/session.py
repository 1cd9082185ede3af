"""The one door to the model: enforces a rollout's limits and records its tokens, in process or behind the proxy."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec.structs import replace

from envserver.protocol.output import Message, RolloutOutput
from envserver.protocol.request import Sampling
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.config import Limits
from envserver.workers.errors import HarnessError, InferenceError, RolloutFault
from envserver.workers.inference.arguments import is_garbled, readable
from envserver.workers.inference.calls import ContextOverflow, Generation, ModelCall
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import HttpFailure
from envserver.workers.inference.ids import IdsText
from envserver.workers.session.clock import Clock
from envserver.workers.session.limits import could_overshoot, room
from envserver.workers.session.trace import Trace


class RolloutStopped(Exception):
    """A limit or a `@stop` method ended the rollout. A harness lets it pass."""


class CallRefused(Exception):
    """The engine or the renderer will not take an untrusted call. The rollout goes on."""


@dataclass(frozen=True, slots=True)
class Policy:
    """The trainer's choices, which override the agent's."""

    model: str
    sampling: Sampling
    session_id: str
    max_staleness: int | None = None


class Session:
    def __init__(
        self,
        inference: Inference,
        policy: Policy,
        rollout: Rollout,
        limits: Limits,
        clock: Clock,
        should_stop: Callable[[], Awaitable[str | None]] | None = None,
    ) -> None:
        self._inference = inference
        self._policy = policy
        self._rollout = rollout
        self._limits = limits
        self._clock = clock
        self._should_stop = should_stop
        self._trace = Trace()
        self._ids_text = IdsText()
        self._fault: RolloutFault | None = None
        self._last_cut: str | None = None
        self._garbled = False
        self._open: list[ModelCall] = []
        self._call_ended: asyncio.Event | None = None
        self._waiting_since = 0.0
        self._model_seconds = 0.0
        rollout.messages = self._trace.graph.messages

    @property
    def model(self) -> str:
        return self._policy.model

    async def complete(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
        *,
        untrusted: bool = False,
    ) -> Generation:
        """Samples the next message of an OpenAI-style chat.

        `options` may hold stop, tool_choice, parallel_tool_calls and response_format. When this raises
        `RolloutStopped` or a fault, the rollout is over, even if the harness carries on. An `untrusted` call may come
        from the model's own code, so once there has been a turn, a bad one raises `CallRefused` instead.
        """
        if self._fault or self._rollout.stop_condition:
            await self._refuse()
        trace, policy, limits = self._trace, self._policy, self._limits
        node = trace.add_messages(messages)
        sent = readable(messages) if self._garbled else [*messages]
        call = ModelCall(
            policy.model, sent, policy.sampling, trace.offer(tools), options, policy.session_id, self._ids_text
        )
        call.oldest_version, call.max_staleness = trace.oldest_version, policy.max_staleness
        try:
            if self._should_stop and self._rollout.turns and (reason := await self._should_stop()):
                self._stop(reason, truncated=False)
            if self._inference.renders or limits.max_input_tokens or limits.max_total_tokens:
                await self._prepare(call, node)
            while self._open and could_overshoot(limits, self._rollout, [*self._open, call]):
                self._call_ended = self._call_ended or asyncio.Event()
                await self._call_ended.wait()
            if self._fault or self._rollout.stop_condition:
                await self._refuse()
            cut_by = self._admit(call, node)
            generation = await self._generate(call)
        except ContextOverflow:
            self._stop("context_length")
        except RolloutFault as fault:
            if self._rollout.turns and self._is_the_calls_own(fault, call):
                if await self._reply_is_to_blame(call, node):
                    self._stop("unreadable_reply")
                if untrusted:
                    raise CallRefused(str(fault)) from None
            self._fault = self._fault or fault
            self._clock.interrupt()
            raise
        if self._fault or self._rollout.stop_condition:  # it ended meanwhile, and may have been scored already
            await self._refuse()
        self._record(call, node, generation, cut_by)
        return generation

    async def count_tokens(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> int:
        """The length of the prompt that these would make. It is not a turn, and its failure is not the rollout's.

        Where neither a renderer nor the engine can count, it is an estimate: a token for every 4 bytes of text.
        """
        sent = readable(messages) if self._garbled else messages
        return await self._inference.count_tokens(ModelCall(self.model, sent, self._policy.sampling, tools))

    def _is_the_calls_own(self, fault: Exception, call: ModelCall) -> bool:
        if isinstance(fault, HttpFailure):
            return fault.status in (400, 413, 422)
        return isinstance(fault, InferenceError) and self._inference.renders and call.prompt_ids is None

    async def _reply_is_to_blame(self, call: ModelCall, node: int) -> bool:
        """Whether a refused call is taken with a harmless reply in place of the last, and still refused as it is."""
        turn, later = self._trace.continued(node)
        if turn is None:
            return False
        harmless = _with_harmless_reply(call.messages, len(call.messages) - later - 1)
        for messages in (harmless, call.messages):
            sampling = replace(call.sampling, max_tokens=1)
            trial = ModelCall(call.model, messages, sampling, call.tools, call.options, call.session_id)
            try:
                await self._generate(trial)
            except (RolloutFault, ContextOverflow) as error:
                return messages is not harmless and self._is_the_calls_own(error, trial)
        return False

    async def _refuse(self) -> NoReturn:
        await asyncio.sleep(0)  # lets the interruption reach a harness that swallows errors in a loop
        raise self._fault or RolloutStopped(self._rollout.stop_condition)

    async def _prepare(self, call: ModelCall, node: int) -> None:
        earlier = self._trace.earlier(node, call.tools) if self._inference.renders else None
        with self._clock.stopped():
            await self._inference.prepare(call, earlier)

    def _admit(self, call: ModelCall, node: int) -> str:
        """Stops the rollout, or fits the call into the room left. Returns the limit that would cut it short."""
        new_input = self._trace.unseen(node, call.prompt_ids) if call.prompt_ids else 1
        cut_by = "max_tokens"
        for name, left in room(self._limits, self._rollout, new_input).items():
            if left <= 0:
                self._stop(name)
            if call.sampling.max_tokens is None or left < call.sampling.max_tokens:
                call.sampling, cut_by = replace(call.sampling, max_tokens=left), name
        if self._clock.expired:
            self._stop("timeout")
        return cut_by

    async def _generate(self, call: ModelCall) -> Generation:
        began = time.monotonic()
        if not self._open:
            self._waiting_since = began
        self._open.append(call)
        self._clock.hold()
        try:
            return await self._inference.generate(call)
        finally:
            self._open.remove(call)
            if not self._open:
                self._model_seconds += time.monotonic() - self._waiting_since
            if self._call_ended:
                self._call_ended.set()
                self._call_ended = None
            self._clock.refund(began, call.last_try_began)
            self._clock.release()

    def _record(self, call: ModelCall, node: int, generation: Generation, cut_by: str) -> None:
        rollout = self._rollout
        rollout.input_tokens += self._trace.add_turn(node, call.tools, generation)
        rollout.output_tokens += generation.usage.completion_tokens
        rollout.turns += 1
        rollout.reply = generation.message["content"]
        self._garbled = self._garbled or ("tool_calls" in generation.message and is_garbled(generation.message))
        self._last_cut = None
        if generation.finish_reason == "length":
            rollout.is_truncated = True
            allowed = call.sampling.max_tokens
            self._last_cut = cut_by if allowed and generation.usage.completion_tokens >= allowed else "context_length"

    def _stop(self, reason: str, *, truncated: bool = True) -> NoReturn:
        if not self._rollout.stop_condition:
            self._rollout.stop_condition = reason
            self._rollout.is_truncated |= truncated
        self._clock.interrupt()
        raise RolloutStopped(reason)

    async def _drive(self, harness: Awaitable[None]) -> None:
        """Runs the harness to its end, and leaves the rollout with a stop condition or raises its fault."""
        rollout = self._rollout
        try:
            in_time = await self._clock.limit(harness)
        except Exception:
            if not self._fault and not rollout.stop_condition:
                raise
            in_time = True  # an agent that was refused a call may crash over it
        if self._fault:
            raise self._fault
        if not rollout.turns and not rollout.stop_condition:
            raise HarnessError(f"the harness {'ended' if in_time else 'ran out of time'} without calling the model")
        if not in_time and not rollout.stop_condition:
            rollout.stop_condition, rollout.is_truncated = "timeout", True
        rollout.stop_condition = rollout.stop_condition or self._last_cut or "completed"

    def _write_to(self, output: RolloutOutput) -> None:
        trace, graph = self._trace, self._trace.graph
        output.prompt = graph.messages[: trace.prompt_length]
        output.completion = graph.messages[trace.prompt_length :]
        output.parents = graph.parents if graph.forked else None
        output.branches = trace.branches
        output.trajectory = trace.turns
        output.policy_version = trace.oldest_version or 0
        output.oai_tools = trace.tools
        if len(trace.turns) > 1 and trace.branches:
            output.metrics = {"forks": float(len(trace.branches) - 1), "drifts": float(trace.drifts)}
        output.timing.model = self._model_seconds


def _with_harmless_reply(messages: list[Message], index: int) -> list[Message]:
    """It keeps the reply's fields, so that an engine which refuses those in any reply still does."""
    reply, later = dict(messages[index]), messages[index + 1 :]
    reply |= {name: "OK." for name in ("content", "reasoning_content") if reply.get(name)}
    if calls := reply.get("tool_calls"):
        reply["tool_calls"] = [calls[0] | {"function": calls[0]["function"] | {"arguments": "{}"}}]
        later = [message for message in later if message.get("tool_call_id") in (None, calls[0].get("id"))]
    else:
        reply["content"] = "OK."
    return [*messages[:index], reply, *later]
