"""Finds out at start-up, by a few short generations, what would spoil training without any error."""

import asyncio
import math
import re
from array import array
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import Attempt, ContextOverflow, Generation, ModelRequest, Route, Tokens, Tools
from envserver.workers.inference.chat import ChatRoute
from envserver.workers.inference.discovery import GREETING, Prober
from envserver.workers.inference.http import HttpFailure
from envserver.workers.inference.versions import Labels

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look up.", "parameters": _PARAMETERS}}]

OPEN_QUESTION: list[Message] = [{"role": "user", "content": "Invent an unusual name for a boat."}]
_TOKENS = 6
"""A model that reasons is certain of its first few tokens."""
_ONE_CANDIDATE = 1e-6
"""As top-p. Given top-k 1 instead, SGLang samples greedily, and leaves the temperature out of its logprobs."""
_HAS_SPANS = re.compile(rb'"weight_versions": ?\[')


class Survey:
    """A question that the engine does not answer gets no verdict, and does not keep a worker from starting."""

    def __init__(self, prober: Prober, endpoint: Endpoint) -> None:
        self._prober = prober
        self._endpoint = endpoint
        self._chat = ChatRoute(endpoint)
        self._tool_options: dict[str, Any] = {}
        self._has_spans = False

    async def ask(self, request: ModelRequest, route: Route | None = None) -> Generation:
        attempt, route = Attempt(request, 0, Labels()), route or self._chat
        body = route.body(attempt, request.sampling.max_tokens)
        response = await self._prober.send(route.url(self._prober.url, attempt), body)
        self._has_spans = bool(_HAS_SPANS.search(response))
        return await route.read(response, attempt)

    async def reading_of(self, messages: list[Message], tools: Tools = None) -> bytes | int:
        """Return the ids that the engine's chat route makes of a conversation or, if it gives none, their number."""
        options = self._tool_options if tools else None
        try:
            reply = await self.ask(ModelRequest(self._endpoint.model, messages, Sampling(max_tokens=1), tools, options))
        except HttpFailure as failure:
            if not tools or options or failure.status != 400:
                raise
            self._tool_options = {"tool_choice": "none"}  # vLLM takes no other, unless it has a parser
            return await self.reading_of(messages, tools)
        return reply.tokens.prompt_ids if reply.tokens else reply.usage.prompt_tokens

    async def has_chat(self) -> bool:
        try:
            await self.reading_of(GREETING)
        except InferenceError:
            return False
        return True

    async def tool_warnings(self, *, engine_parses: bool) -> list[str]:
        """`engine_parses` says that calls with tools take the chat route."""
        try:
            without, given = await asyncio.gather(self.reading_of(GREETING), self.reading_of(GREETING, TOOLS))
        except (InferenceError, ContextOverflow):
            return []
        if without and without == given:
            return ["the model's chat template drops tools, so the model is never shown any"]
        if engine_parses and self._endpoint.engine == "sglang":
            if not (await self._prober.sglang_settings(self._prober.url)).get("tool_call_parser", "unknown"):
                return ["nothing parses the model's tool calls: start SGLang with --tool-call-parser"]
        elif engine_parses and self._tool_options:
            return [
                "nothing parses the model's tool calls: start vLLM with --enable-auto-tool-choice --tool-call-parser"
            ]
        return []

    async def sampling_facts(self, endpoint: Endpoint, question: ModelRequest, route: Route) -> Endpoint:
        """Return the endpoint, with what its logprobs mean and whether it obeys seeds and names its weights."""
        asks = {"return_weight_versions": True} if endpoint.engine == "vllm" else {}
        cold, hot = (Sampling(heat, _ONE_CANDIDATE, max_tokens=_TOKENS, extra_body=asks) for heat in (0.1, 2.0))
        seeded = Sampling(2.0, max_tokens=_TOKENS, seed=1, extra_body=asks)
        asking = (self.ask(replace(question, sampling=each), route) for each in (cold, hot, seeded, seeded))
        replies = await asyncio.gather(*asking, return_exceptions=True)
        tokens = [reply.tokens for reply in replies if isinstance(reply, Generation) and reply.tokens]
        if len(tokens) < len(replies):
            return endpoint
        return replace(
            endpoint,
            logprobs_mode=_logprobs_mode(*tokens[:2]),
            obeys_seeds=tokens[2].sampled_ids == tokens[3].sampled_ids,
            weight_versions=self._has_spans,
        )


def _logprobs_mode(cold: Tokens, hot: Tokens) -> str:
    """With one candidate, the tokens are the same at any temperature. Raw logprobs are too, and are not all 0."""
    ids = zip(array("i", cold.sampled_ids), array("i", hot.sampled_ids), strict=False)
    alike = len([*takewhile(lambda pair: pair[0] == pair[1], ids)])
    first, second = (sum(array("f", tokens.logprobs)[:alike]) for tokens in (cold, hot))
    is_raw = second < -1e-6 and math.isclose(first, second, rel_tol=0.25)
    return "" if not alike else "raw" if is_raw else "processed"
