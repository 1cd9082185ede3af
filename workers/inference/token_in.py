"""The token-in, token-out client: it renders prompts itself, so that a later turn extends the very ids sampled."""

import asyncio
import json
import math
import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

import structlog
from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message, Usage
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import ConfigError, InferenceError, RolloutFault
from envserver.workers.inference.calls import (
    AbortedMidway,
    Attempt,
    Begun,
    ContextOverflow,
    Earlier,
    Generation,
    ModelRequest,
    RenderingRefused,
    Tokens,
    Tools,
)
from envserver.workers.inference.chat import has_grammar, stop_strings
from envserver.workers.inference.formats import Format
from envserver.workers.inference.ids import unpack_ids
from envserver.workers.inference.rendering import Rendering
from envserver.workers.inference.routes import Sampled, Sglang, Vllm, VllmScaleOut, read_experts
from envserver.workers.inference.tokenizer import Tokenizer

log = structlog.get_logger()
T = TypeVar("T")

_SMALL_TEXT = 2**14
"""Characters that render in a few milliseconds. A thread would hold the GIL for as long, and cost as much again."""
_FEW_TOKENS = 2**14
_SMALL_EXPERTS = 2**16
"""Characters of base64."""
_REMEDY = "give --inference.tokenizer the base model's hub id or folder"


class TokenIn:
    def __init__(self, config: RolloutConfig, endpoint: Endpoint) -> None:
        """Load the tokenizer and the renderer. This blocks, and may download files."""
        if not endpoint.token_ids:
            raise ConfigError("--inference.client tokens needs vLLM or SGLang, and this server gives no token ids")
        if endpoint.engine == "vllm" and not endpoint.max_model_len:
            raise ConfigError(f"--inference.client tokens needs /v1/models to list {endpoint.model}'s max_model_len")
        options = config.inference
        self._context = endpoint.max_model_len
        self._wants_experts = options.routed_experts
        self._is_as_chat = options.client == "auto"
        self.leaves_reasoning = False
        """Whether reasoning stays in a reply's text."""
        kinds = [Sglang] if endpoint.engine == "sglang" else [VllmScaleOut, Vllm]
        self._routes = [kind(endpoint, options.routed_experts) for kind in kinds]
        self.paths = [route.path for route in self._routes]
        """The routes that this kind of engine may have, best first. The last takes any call."""
        self._best = self._routes[-1]
        self._tokenizer = Tokenizer(options.tokenizer or endpoint.tokenizer, _REMEDY)
        self._format = Format(self._tokenizer, options.renderer)
        self._renderings = lru_cache(maxsize=32)(self._new_rendering)
        try:
            self._renderings("{}")
        except Exception as error:  # a renderer asserts that the tokenizer has its markers
            raise ConfigError(
                f"the {self._format.name} renderer does not fit {self._tokenizer.name_or_path}: {error}"
            ) from error

    def use(self, path: str) -> None:
        """Prefer one of `paths` from now on."""
        self._best = next((route for route in self._routes if route.path == path), self._routes[-1])

    def check_tokenizer(self, messages: list[Message], engine_ids: bytes) -> None:
        """Refuse another model's tokenizer, given the ids that the engine made of `messages`."""
        self._tokenizer.check_reading(engine_ids, messages[-1]["content"])

    def difference(self, messages: list[Message], tools: Tools, theirs: bytes | int) -> str:
        """Say where our rendering first differs from the engine's ids, or from their number."""
        ours = self._renderings("{}").render(messages, tools)
        if theirs in (ours, len(ours) // 4):
            return ""
        if isinstance(theirs, int):
            here, there = f"{len(ours) // 4} tokens", f"{theirs} tokens"
        else:
            texts = [self._tokenizer.decode(unpack_ids(ids)) for ids in (ours, theirs)]
            start = max(0, len(os.path.commonprefix(texts)) - 20)  # noqa: RUF071
            here, there = (repr(text[start : start + 60]) for text in texts)
        return f"prompts are rendered differently here than by the inference server: {here} against {there}"

    def text(self, tokens: Tokens) -> str:
        return self._renderings("{}").text(tokens.sampled_ids)

    def read_back(self, messages: list[Message], tools: Tools, reply: int) -> Message:
        return self._renderings("{}").read_back(messages, tools, reply)

    async def prepare(self, call: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        try:
            return await self._render(call, earlier)
        except InferenceError as error:
            raise RenderingRefused(str(error), retryable=False) from error

    async def _render(self, call: ModelRequest, earlier: Earlier | None) -> ModelRequest:
        messages, tools = call.messages, call.tools
        if call.options and call.options.get("tool_choice") not in (None, "auto"):
            _warn_of_tool_choice()
        if earlier:
            rendering = await _run(lambda: self._rendering(call), is_small=True)
            is_small = _is_small(rendering.read_to_extend(messages, earlier.later))
            extended = await _run(lambda: rendering.extend(earlier, messages, tools), is_small)
            if extended:
                return replace(call, prompt_ids=extended, is_rendered=True, inherited=len(earlier.ids) // 4)
        is_small = _is_small([*messages, *(tools or ())])
        ids = await _run(lambda: self._rendering(call).render(messages, tools), is_small)
        return replace(call, prompt_ids=ids, is_rendered=True)

    def url(self, base_url: str, attempt: Attempt) -> str:
        return base_url.removesuffix("/v1") + self._route(attempt.request).path

    def body(self, attempt: Attempt, max_tokens: int | None) -> dict[str, Any]:
        call, ids = attempt.request, _read_so_far(attempt)
        if self._context and len(ids) // 4 >= self._context:
            raise ContextOverflow(f"the prompt has {len(ids) // 4} tokens")
        if max_tokens and attempt.begun:
            max_tokens -= len(attempt.begun.tokens.sampled_ids) // 4
        return self._route(call).request(call, ids, max_tokens, self._rendering(call).stop_ids)

    async def read(self, response: bytes, attempt: Attempt) -> Generation:
        call = attempt.request
        sampled = self._route(call).read(response, call, _read_so_far(attempt))
        tokens, versions, arrays = whole = _joined(attempt, sampled)
        if sampled.finish_reason == "abort":
            count, context = len(tokens.sampled_ids) // 4, self._context or math.inf
            if count < min(call.sampling.max_tokens or math.inf, context - len(tokens.prompt_ids) // 4):
                raise AbortedMidway(whole)
            sampled = sampled._replace(finish_reason="length")  # there is no room to go on in
        is_small = len(tokens.sampled_ids) // 4 < _FEW_TOKENS
        message = await _run(lambda: self.parse(call, tokens), is_small)
        reason = "tool_calls" if "tool_calls" in message and sampled.finish_reason == "stop" else sampled.finish_reason
        usage = Usage(len(tokens.prompt_ids) // 4, len(tokens.sampled_ids) // 4)
        generation = Generation(message, reason, usage, tokens, None, versions, arrays, has_grammar(call))
        if self._wants_experts:
            is_small = len(sampled.experts or "") < _SMALL_EXPERTS
            generation.experts = await _run(lambda: read_experts(self._best, sampled, call.inherited), is_small)
        return generation

    def _route(self, call: ModelRequest) -> Vllm | Sglang:
        return self._routes[-1] if isinstance(self._best, VllmScaleOut) and not self._best.takes(call) else self._best

    def parse(self, call: ModelRequest, tokens: Tokens) -> Message:
        keeps = call.sampling.extra_body.get("skip_special_tokens") is False
        rendering = self._rendering(call)
        message = rendering.parse(tokens.sampled_ids, tokens.prompt_ids, call.tools, keep_special=keeps)
        if self._is_as_chat:
            self._make_like_chat(message, call, lambda: rendering.text(tokens.sampled_ids, keep_special=keeps))
            self._cut_stop_token(message, call, tokens)
        _cut_at_stop(message, call)
        return message

    def _make_like_chat(self, message: Message, call: ModelRequest, text: Callable[[], str]) -> None:
        """Undo the parsing that the engine's chat route would not have done, so that no reward depends on the path."""
        if not call.tools and message.pop("tool_calls", None):  # the taskset may read them from the text
            message["content"] = text().split("</think>", 1)[-1] if "reasoning_content" in message else text()
        if "tool_calls" in message:
            if (call.options or {}).get("parallel_tool_calls") is False:
                del message["tool_calls"][1:]  # as vLLM does
            if self.leaves_reasoning:
                thinking, end, _ = text().partition("</think>")
                if end and end not in message["content"]:
                    message["content"] = thinking + end + message["content"]
                    message.pop("reasoning_content", None)
        elif self.leaves_reasoning:
            message["content"] = text()
            message.pop("reasoning_content", None)

    def _cut_stop_token(self, message: Message, call: ModelRequest, tokens: Tokens) -> None:
        """Take the text of one of `stop_token_ids` off the reply that it ended. It stays in the ids."""
        extra, last = call.sampling.extra_body, unpack_ids(tokens.sampled_ids[-4:])
        if last[0] in (extra.get("stop_token_ids") or ()) and not extra.get("include_stop_str_in_output"):
            message["content"] = message["content"].removesuffix(self._tokenizer.decode(last))

    def _rendering(self, call: ModelRequest) -> Rendering:
        if not (extra := call.sampling.extra_body):
            return self._renderings("{}")
        if "chat_template" in extra:
            raise InferenceError("the tokens client cannot use extra_body's chat_template", retryable=False)
        variables = {"reasoning_effort": extra["reasoning_effort"]} if "reasoning_effort" in extra else {}
        variables |= extra.get("chat_template_kwargs") or {}
        return self._renderings(json.dumps(variables) if variables else "{}")

    def _new_rendering(self, variables: str) -> Rendering:
        return Rendering(self._tokenizer, self._format, json.loads(variables))


def _read_so_far(attempt: Attempt) -> bytes:
    prompt_ids = attempt.request.prompt_ids
    assert prompt_ids is not None
    return prompt_ids + attempt.begun.tokens.sampled_ids if attempt.begun else prompt_ids


def _joined(attempt: Attempt, sampled: Sampled) -> Begun:
    """Append this reply to what the aborted tries sampled, as one generation."""
    new = sampled.tokens
    versions = attempt.labels.spans(sampled.versions, len(new.sampled_ids) // 4, attempt.version)
    if attempt.begun is None:
        return Begun(new, versions, sampled.arrays)
    begun, earlier_versions, earlier_arrays = attempt.begun
    offset = len(begun.sampled_ids) // 4
    return Begun(
        Tokens(begun.prompt_ids, begun.sampled_ids + new.sampled_ids, begun.logprobs + new.logprobs),
        [*earlier_versions, *((version, offset + start, offset + end) for version, start, end in versions)],
        [*earlier_arrays, *(replace(rows, start=offset) for rows in sampled.arrays)],
    )


async def _run(work: Callable[[], T], is_small: bool) -> T:
    try:
        return work() if is_small else await asyncio.to_thread(work)
    except RolloutFault:
        raise
    except Exception as error:  # as an engine answers 400 when its template refuses
        raise InferenceError(f"the renderer failed: {type(error).__name__}: {error}", retryable=False) from error


def _is_small(messages: list[Message]) -> bool:
    return len(messages) < 32 and sum(map(_length, messages)) < _SMALL_TEXT


def _length(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    return sum(map(_length, value)) if isinstance(value, list) else 1


def _cut_at_stop(message: Message, call: ModelRequest) -> None:
    """Cut the text at a stop string, as the chat route does. The string stays in the ids."""
    stops = stop_strings(call)
    if not stops or call.sampling.extra_body.get("include_stop_str_in_output"):
        return
    field = "content" if message["content"] or "reasoning_content" not in message else "reasoning_content"
    for stop in [stops] if isinstance(stops, str) else stops:
        message[field] = message[field].partition(stop)[0]


@cache
def _warn_of_tool_choice() -> None:
    log.warning("the tokens client does not enforce an agent's tool_choice: the model chooses")
