"""Chooses the path of each call: the engine's chat route, or token-in where that is known to give the same prompts."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog
from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message
from envserver.protocol.request import SAMPLING_FIELDS, Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import ConfigError, InferenceError
from envserver.workers.inference.calls import ContextOverflow, Earlier, ModelRequest, RenderingRefused, Tools
from envserver.workers.inference.chat import ChatRoute, has_grammar
from envserver.workers.inference.discovery import GREETING, Prober
from envserver.workers.inference.survey import OPEN_QUESTION, TOOLS, Survey

if TYPE_CHECKING:
    from envserver.workers.inference.token_in import TokenIn

log = structlog.get_logger()

_FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_CHAT: list[Message] = [*GREETING, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "And?"}]
_TOOL_USE: list[Message] = [
    *GREETING,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
    },
    {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "Rain."},
]
_FIRST_WORDS = 12
"""Enough tokens to get past a header, into a model's reasoning."""
_THINKING_SWITCHES: list[dict[str, bool]] = [{}, {"enable_thinking": True}, {"thinking": True}]
"""Some models reason only if their template is told to."""
_SAME_ON_BOTH_PATHS = {
    *("cache_salt", "priority", "min_tokens", "ignore_eos", "stop_token_ids", "logit_bias"),
    *("chat_template_kwargs", "logprobs", "return_token_ids", "n", "stream"),
    *SAMPLING_FIELDS,
}
"""The fields of `extra_body` that do not keep a call on the chat route.

`reasoning_effort` is not one: engines derive other template variables from it, each version in its own way.
"""


class Needs(NamedTuple):
    """What a worker's tasksets may ask of the model."""

    several_turns: bool = False
    tools: bool = False


class Paths:
    """Loads a tokenizer only once some rollout may need it. The verdict is `endpoint.token_in`."""

    def __init__(self, config: RolloutConfig, prober: Prober, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.token_in: TokenIn | None = None
        self._config = config
        self._options = config.inference
        self._prober = prober
        self._survey = Survey(prober, endpoint)
        self._lock = asyncio.Lock()
        self._has_warned = False

    async def start(self, needs: Needs, *, is_first: bool) -> None:
        """Only a pool's first workers examine the engine. Later ones are given the endpoint that those found."""
        why_chat = self.endpoint.why_chat
        if self._options.client == "chat" or not (self.endpoint.token_ids or self._is_forced):
            self.endpoint = replace(self.endpoint, token_in="never")
        elif needs.several_turns or self._is_forced or self.endpoint.ids_need_token_in:
            await self._open(needs.tools)
            if not is_first and self.endpoint.why_chat != why_chat:  # only the first verdict reaches the server's log
                log.warning("this worker takes the chat route, unlike the others", reason=self.endpoint.why_chat)
        if is_first and self.endpoint.extended:
            await self._take_survey(needs)

    async def render(self, request: ModelRequest, earlier: Earlier | None) -> ModelRequest | None:
        """Return the request with its prompt's ids, or None if it has to take the chat route."""
        needs_token_in = request.sampling.top_logprobs or request.sampling.sampling_mask
        if needs_token_in and not self.token_in:
            async with self._lock:
                if not self.token_in and self.endpoint.token_in != "never":
                    try:
                        await self._open(tools=True)
                    except ConfigError as error:
                        self._give_up(str(error))
        if self.token_in and self.endpoint.token_in == "always":
            return await self.token_in.prepare(request, earlier)
        obstacle = self._obstacle(request)
        if self.token_in and not obstacle:
            try:
                return await self.token_in.prepare(request, earlier)
            except RenderingRefused as refusal:
                obstacle = str(refusal)
        if needs_token_in:
            raise RenderingRefused(f"top_logprobs and sampling_mask need token-in, but {obstacle}", retryable=False)
        if self.endpoint.ids_need_token_in and not self._has_warned:
            self._has_warned = True
            log.warning("a call takes the chat route, which gives no ids here, so it is not trained", reason=obstacle)
        return None

    @property
    def _is_forced(self) -> bool:
        return self._options.client == "tokens" or self._options.routed_experts

    def _obstacle(self, request: ModelRequest) -> str:
        """Say what keeps this call on the chat route, if anything."""
        if not self.token_in:
            return self.endpoint.why_chat or "the server has --inference.client chat, or gets no token ids"
        if self.endpoint.token_in == "without tools" and _involves_tools(request):
            return self.endpoint.why_chat or "start-up did not examine tools"
        if request.options and request.options.get("tool_choice") not in (None, "auto"):
            return "only the chat route enforces tool_choice"
        if self.endpoint.engine == "sglang" and not self.endpoint.leaves_reasoning and has_grammar(request):
            return "only SGLang's chat route lets a model reason before a response_format applies"
        for name in request.sampling.extra_body.keys() - _SAME_ON_BOTH_PATHS:
            return f"extra_body has {name!r}"
        contents = (content for message in request.messages if type(content := message.get("content")) is list)
        if any(not isinstance(part, dict) or part.get("type") != "text" for content in contents for part in content):
            return "the prompt has more than text"
        return ""

    async def _open(self, tools: bool) -> None:
        if self.endpoint.token_in == "never":
            return
        is_known = bool(self.endpoint.token_in)
        is_promised = self.endpoint.token_in == "always" or (is_known and self.endpoint.ids_need_token_in)
        try:
            token_in = await asyncio.to_thread(self._load)
            if not is_known:
                await self._judge(token_in, tools)
            elif tools and self.endpoint.token_in == "without tools" and not self.endpoint.why_chat:
                await self._judge_tools(token_in)  # the pool's first worker had no taskset with any
        except Exception as error:  # a model's files may be unreadable here, and its template may raise anything
            options = self._options
            was_asked_for = self._is_forced or options.tokenizer or options.renderer.name or options.renderer.options
            if was_asked_for or is_promised:
                raise
            self._give_up(str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}")
        if self.endpoint.token_in != "never":
            token_in.use(self.endpoint.token_route)
            token_in.leaves_reasoning = self.endpoint.leaves_reasoning
            self.token_in = token_in

    def _load(self) -> "TokenIn":
        name = self._options.tokenizer or self.endpoint.tokenizer
        if not self._is_forced and not self._options.tokenizer:
            if self._prober.base_models > 1:
                raise ConfigError("the inference server lists several base models; name one's --inference.tokenizer")
            if "/" not in name and not Path(name).is_dir():  # a served name, which the hub need not hear of
                raise ConfigError(f"no tokenizer is known for {name}; give --inference.tokenizer")
        from envserver.workers.inference.token_in import TokenIn  # the chat path never pays for it

        return TokenIn(self._config, self.endpoint)

    async def _judge(self, token_in: "TokenIn", tools: bool) -> None:
        if self._prober.greeting_ids:
            token_in.check_tokenizer(GREETING, self._prober.greeting_ids)
        route = await self._best_route(token_in)
        self.endpoint = replace(self.endpoint, token_route=route or "", token_in="always")  # unless it is limited below
        if self.endpoint.ids_need_token_in and not await self._survey.has_chat():
            return
        if self._is_forced:
            if difference := await self._difference(token_in, GREETING):
                self.endpoint = replace(self.endpoint, warnings=(difference,))
        elif route is None:
            self._give_up("the inference server does not take token ids")
        elif difference := await self._difference(token_in, _CHAT) or await self._judge_reasoning(token_in):
            self._give_up(difference)
        elif tools:
            await self._judge_tools(token_in)
        else:
            self.endpoint = replace(self.endpoint, token_in="without tools")

    async def _judge_tools(self, token_in: "TokenIn") -> None:
        difference = await self._tool_difference(token_in)
        verdict = "without tools" if difference else "multi-turn"
        self.endpoint = replace(self.endpoint, token_in=verdict, why_chat=difference)

    def _give_up(self, reason: str) -> None:
        has_ids = self.endpoint.token_ids and not self.endpoint.ids_need_token_in
        self.endpoint = replace(
            self.endpoint, token_in="never", why_chat=reason, token_ids=has_ids, ids_need_token_in=False
        )

    async def _best_route(self, token_in: "TokenIn") -> str | None:
        request = await self._prepared(token_in, GREETING, Sampling(max_tokens=1))
        for path in token_in.paths:
            token_in.use(path)
            try:
                await self._survey.ask(request, token_in)
                return path
            except (InferenceError, ContextOverflow):
                continue
        return None

    async def _difference(self, token_in: "TokenIn", messages: list[Message], tools: Tools = None) -> str:
        """Say how our rendering of a conversation differs from the engine's, if it does."""
        try:
            theirs = await self._survey.reading_of(messages, tools)
        except (InferenceError, ContextOverflow) as error:
            return f"the inference server did not render a sample conversation: {error}"
        try:
            return token_in.difference(messages, tools, theirs)
        except Exception as error:  # a template may raise anything
            return f"a sample conversation cannot be rendered here: {error}"

    async def _judge_reasoning(self, token_in: "TokenIn") -> str:
        """Learn whether the engine takes reasoning out of a reply's text, and say why we cannot do likewise, if so.

        Graders read that text, so it has to be the same on both paths.
        """
        plain = ModelRequest(self.endpoint.model, OPEN_QUESTION, Sampling(temperature=0, max_tokens=_FIRST_WORDS))
        for switch in _THINKING_SWITCHES:
            extra = {"chat_template_kwargs": switch} if switch else {}
            request = replace(plain, sampling=replace(plain.sampling, extra_body=extra))
            try:
                reply = await self._survey.ask(request)
            except (InferenceError, ContextOverflow) as error:
                if switch and not getattr(error, "retryable", False):  # it takes no such variable
                    continue
                return f"the inference server did not answer a sample question: {error}"
            if "reasoning_content" in reply.message:
                if reply.tokens:
                    ours = token_in.parse(plain, reply.tokens)
                else:
                    ours = (await self._survey.ask(await token_in.prepare(request), token_in)).message
                is_found = "reasoning_content" in ours
                return "" if is_found else "no parser here is seen to find the reasoning that the engine's does"
            if "think>" in reply.message["content"]:
                break
            if reply.tokens and "think>" in token_in.text(reply.tokens):  # the engine took out an empty block
                return ""
        self.endpoint = replace(self.endpoint, leaves_reasoning=True)
        return ""

    async def _tool_difference(self, token_in: "TokenIn") -> str:
        if difference := await self._difference(token_in, _TOOL_USE, TOOLS):
            return difference
        # The engine renders this call as we do, so reading it back shows that our parser knows the model's syntax.
        calls = token_in.read_back(_TOOL_USE, TOOLS, 1).get("tool_calls", ())
        found = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        is_same = found == [(_FUNCTION["name"], _FUNCTION["arguments"])]
        return "" if is_same else "no parser here reads this model's tool calls"

    async def _prepared(self, token_in: "TokenIn", messages: list[Message], sampling: Sampling) -> ModelRequest:
        try:
            return await token_in.prepare(ModelRequest(self.endpoint.model, messages, sampling))
        except RenderingRefused as error:
            raise ConfigError(f"the model's chat template fails on a greeting: {error}") from error

    async def _take_survey(self, needs: Needs) -> None:
        endpoint = self.endpoint
        if needs.tools:
            engine_parses = endpoint.token_in not in ("always", "multi-turn")
            found = await self._survey.tool_warnings(engine_parses=engine_parses)
            endpoint = replace(endpoint, warnings=(*endpoint.warnings, *found))
        if self.token_in and (endpoint.token_in == "always" or endpoint.ids_need_token_in):
            question = await self._prepared(self.token_in, OPEN_QUESTION, Sampling())
            endpoint = await self._survey.sampling_facts(endpoint, question, self.token_in)
        elif endpoint.token_ids:
            question = ModelRequest(endpoint.model, OPEN_QUESTION, Sampling())
            endpoint = await self._survey.sampling_facts(endpoint, question, ChatRoute(endpoint))
        self.endpoint = endpoint


def _involves_tools(request: ModelRequest) -> bool:
    return bool(request.tools) or any(message.get("tool_calls") for message in request.messages)
