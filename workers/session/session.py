"""One agent's calls to the model, in process or behind the proxy: enforces the limits, and records the tokens."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Protocol

from msgspec import Struct
from msgspec.structs import replace

from envserver.protocol.messages import MAX_RESULT_BYTES
from envserver.protocol.output import Message, Turn
from envserver.protocol.request import Sampling
from envserver.workers.config import Limits
from envserver.workers.errors import HarnessError, InferenceError, RolloutFault, provoked
from envserver.workers.inference.arguments import is_garbled, readable
from envserver.workers.inference.calls import AGENT_OPTIONS, ContextOverflow, Generation, Model, ModelRequest
from envserver.workers.inference.counting import estimate
from envserver.workers.inference.ids import IdsText
from envserver.workers.options import nearest
from envserver.workers.session.limits import could_overshoot, room
from envserver.workers.session.main_conversation import MainConversation
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.refusals import could_be_about_text, is_refusal, reply_is_to_blame, takes_a_greeting
from envserver.workers.session.replay import Replay
from envserver.workers.session.trace import Trace

_MOST_UNTRUSTED_BYTES = MAX_RESULT_BYTES // 2
"""Even a refused call's messages are kept, so code in a sandbox could make its result too large to be scored."""


class RolloutStopped(Exception):
    """A limit or a `@stop` method ended the rollout. A harness lets it pass."""


class CallRefused(Exception):
    """The engine or the renderer will not take an untrusted call. The rollout goes on."""


class CallSettings(Struct, frozen=True):
    """The trainer's and the operator's choices for every call, which override the agent's."""

    model: str
    sampling: Sampling
    session_id: str
    limits: Limits
    max_staleness: int | None = None
    untrained: ModelRequest | None = None
    """For an untrained agent: a request with its key and its temperature."""


class SessionOwner(Protocol):
    """What a session needs of the rollout that it belongs to."""

    outcome: Outcome
    stop_reason: Callable[[], Awaitable[str | None]] | None
    """Returns the name of the first `@stop` method that is true."""
    prompt: str | list[Message] | None
    replay: Replay | None

    @property
    def turns(self) -> int:
        """How many the trained agents have taken between them."""

    def show_messages(self, trace: Trace) -> None:
        """Let the taskset see the messages that have been added to `trace`."""

    def show_turn(self, trace: Trace, turn: Turn, new_input: int, *, is_main: bool) -> None:
        """Let the taskset see the latest turn, which read `new_input` tokens that no branch had."""


class Session:
    def __init__(self, model: Model, settings: CallSettings, owner: SessionOwner, trace: Trace) -> None:
        self.trace = trace
        self.model_seconds = 0.0
        """The time for which at least one call was open."""
        self._model = model
        self._settings = settings
        self._owner = owner
        self._outcome = owner.outcome
        self._main: MainConversation | None = None
        self._ids_text = IdsText()
        self._garbled = False
        self._untrusted_bytes = 0
        self._open: list[ModelRequest] = []
        self._call_ended: asyncio.Event | None = None
        self._waiting_since = 0.0

    @property
    def model(self) -> str:
        return self._settings.model

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    async def complete(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
        *,
        untrusted: bool = False,
        side: bool = False,
    ) -> Generation:
        """Sample the next message of an OpenAI-style chat.

        `options` may hold stop, tool_choice, parallel_tool_calls and response_format. A `side` call, such as for a
        summary, is trained like any other, but is not `rollout.reply`. When this raises `RolloutStopped` or a fault,
        the rollout is over, even if the harness carries on. An `untrusted` call may come from the model's own code, so
        once there has been a turn, a bad one raises `CallRefused` instead.
        """
        if options:
            self._check_options(options)
        if self._outcome.is_over:
            await self._refuse()
        trace, settings = self.trace, self._settings
        known = len(trace.graph.messages)
        node = trace.add_messages(messages)
        if untrusted:
            self._main = self._main or MainConversation(trace, self._owner.prompt)
            self._untrusted_bytes += len(ascii(trace.graph.messages[known:]))
        if not side and self._is_main(node, tools, untrusted):
            trace.main = node
        self._owner.show_messages(trace)
        request = ModelRequest(
            settings.model,
            readable(messages) if self._garbled else [*messages],
            settings.sampling,
            trace.offer(tools),
            options,
            settings.session_id,
            self._ids_text,
            trace.oldest_version,
            settings.max_staleness,
        )
        if like := settings.untrained:
            options = (like.options or {}) | (options or {})
            request = replace(request, options=options, trained=False, api_key=like.api_key)
        if self._untrusted_bytes > _MOST_UNTRUSTED_BYTES:
            self._stop("context_length")
        try:
            if self._owner.stop_reason and self._owner.turns and (reason := await self._owner.stop_reason()):
                self._stop(reason, truncated=False)
            recorded = self._recorded_reply(self._owner.replay, node) if self._owner.replay else None
            request, limited_by = (request, "max_tokens") if recorded else await self._admit(request, node)
            # Code in the sandbox could call an untrained agent for ever, so that time is the policy's.
            generation = recorded or await self._generate(request, is_charged=request.trained or untrusted)
        except ContextOverflow:
            self._stop("context_length")
        except RolloutFault as fault:
            await self._fail(fault, request, node, untrusted)
        if self._outcome.is_over:  # it ended meanwhile, and may have been scored already
            await self._refuse()
        is_main = not side and self._is_main(node, tools, untrusted)
        self._record(request, node, generation, limited_by, is_main, replayed=recorded is not None)
        return generation

    async def count_tokens(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> int:
        """Count the tokens of the prompt that these would make. This is not a turn, and it never fails the rollout.

        Where neither a renderer nor the engine can count, it is an estimate: a token for every 4 bytes of text.
        """
        sent = readable(messages) if self._garbled else messages
        request = ModelRequest(self.model, sent, self._settings.sampling, tools)
        try:
            ids = (await self._model.prepare(request)).prompt_ids
        except InferenceError:  # the renderer refuses them, as it will again if they are sent to the model
            ids = None
        return len(ids) // 4 if ids else estimate(request)

    def _check_options(self, options: dict[str, Any]) -> None:
        for name in options:
            if name not in AGENT_OPTIONS:
                problem = f"a model call has no option {name!r}; {nearest(str(name), AGENT_OPTIONS)}"
                self._outcome.fail(fault := HarnessError(problem, retryable=False))
                raise fault

    def _is_main(self, node: int, tools: object, untrusted: bool) -> bool:
        return not untrusted or self._main is None or self._main.includes(node, bool(tools))

    def _recorded_reply(self, replay: Replay, node: int) -> Generation | None:
        reply = replay.reply(self.trace.agent, self.trace.graph.conversation(node))
        if reply is None and replay.prefix.replay_only:
            self._stop(replay.ending(), truncated=False)
        return reply

    async def _admit(self, request: ModelRequest, node: int) -> tuple[ModelRequest, str]:
        """Stop the rollout, or fit the request into the room left. Also return the limit that would cut it short."""
        trace, limits, outcome = self.trace, self._settings.limits, self._outcome
        needs_count = bool(limits.max_input_tokens or limits.max_total_tokens)
        if self._model.renders or needs_count:
            earlier = trace.earlier(node, request.tools) if self._model.renders else None
            with outcome.time_limit.stopped():
                request = await self._model.prepare(replace(request, needs_count=needs_count), earlier)
        while self._open and could_overshoot(limits, trace, [*self._open, request]):
            self._call_ended = self._call_ended or asyncio.Event()
            await self._call_ended.wait()
        if outcome.is_over:
            await self._refuse()
        new_input = trace.count_new_tokens(node, request.prompt_ids) if needs_count and request.prompt_ids else 1
        limited_by = "max_tokens"
        for name, left in room(limits, trace, new_input).items():
            if left <= 0:
                self._stop(name)
            if request.sampling.max_tokens is None or left < request.sampling.max_tokens:
                request, limited_by = replace(request, sampling=replace(request.sampling, max_tokens=left)), name
        if outcome.time_limit.is_spent:
            self._stop("timeout")
        return request, limited_by

    async def _generate(self, request: ModelRequest, is_charged: bool = True) -> Generation:
        limit = self._outcome.time_limit
        began = limit.hold()  # only the call's end shows whose time it was
        if not self._open:
            self._waiting_since = began
        self._open.append(request)
        try:
            return await self._model.generate(request, limit)
        finally:
            self._open.remove(request)
            if not self._open:
                self.model_seconds += time.monotonic() - self._waiting_since
            if self._call_ended:
                self._call_ended.set()
                self._call_ended = None
            if not is_charged:
                limit.excuse(began, time.monotonic())
            limit.release(began)

    async def _fail(self, fault: RolloutFault, request: ModelRequest, node: int, untrusted: bool) -> NoReturn:
        if self._owner.turns and could_be_about_text(fault):
            turn, later = self.trace.continued(node) if request.trained else (None, 0)
            if turn and await reply_is_to_blame(request, len(request.messages) - later - 1, self._generate):
                self._stop("unreadable_reply")
            if untrusted and is_refusal(fault) and await self._is_known_to_answer():
                raise CallRefused(str(fault)) from None
        self._outcome.fail(provoked(fault) if could_be_about_text(fault) else fault)
        raise fault

    async def _is_known_to_answer(self) -> bool:
        """Whether this agent's model takes other calls. If it takes none, a refusal is the operator's doing."""
        like = self._settings.untrained
        return like is None or bool(self.trace.turns) or await takes_a_greeting(like, self._generate)

    def _record(
        self,
        request: ModelRequest,
        node: int,
        generation: Generation,
        limited_by: str,
        is_main: bool,
        *,
        replayed: bool,
    ) -> None:
        trace = self.trace
        new_input = trace.add_turn(node, request.tools, generation, replayed=replayed)
        turn = trace.turns[-1]
        if is_main:
            trace.main, trace.reply = turn.message, generation.message["content"]
            if self._main:
                self._main.follow(node, turn.message, bool(request.tools))
        self._garbled = self._garbled or ("tool_calls" in generation.message and is_garbled(generation.message))
        cut_by = None
        if generation.finish_reason == "length":
            allowed = request.sampling.max_tokens
            cut_by = limited_by if allowed and generation.usage.completion_tokens >= allowed else "context_length"
        if request.trained:
            self._outcome.record_reply(cut_by, is_main=is_main)
        self._owner.show_turn(trace, turn, new_input, is_main=is_main)

    def _stop(self, reason: str, *, truncated: bool = True) -> NoReturn:
        self._outcome.stop(reason, truncated=truncated)
        raise RolloutStopped(reason)

    async def _refuse(self) -> NoReturn:
        await asyncio.sleep(0)  # lets the cancellation reach a harness that swallows errors in a loop
        raise self._outcome.fault or RolloutStopped(self._outcome.stop_condition)
