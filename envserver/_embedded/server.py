"""vLLM's HTTP routes, in front of the engine."""

import asyncio
import ipaddress
import time
import uuid
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import TemplateError

from envserver._embedded import api
from envserver._embedded.api import ApiError, Json
from envserver._embedded.engine import Engine
from envserver._embedded.generation import Generation
from envserver._embedded.text import TextCodec
from envserver.workers.errors import ConfigError

_MAX_BODY_BYTES = 2**24
_ERROR_TYPES = {403: "PermissionDeniedError", 404: "NotFoundError", 500: "InternalServerError"}


class ModelServer:
    def __init__(self, name: str, engine: Engine, codec: TextCodec) -> None:
        self._name = name
        self._engine = engine
        self._codec = codec

    async def listen(self, host: str, port: int) -> str:
        """Starts to serve, and returns the base URL."""
        app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/load", self._load)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._completion)
        app.router.add_post("/update_weights_from_disk", self._update_weights)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, host.strip("[]"), port, backlog=4096).start()
        return f"http://{host}:{runner.addresses[0][1]}/v1"

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _load(self, _: web.Request) -> web.Response:
        return _reply({"server_load": self._engine.load})

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "envserver"}
        limits = {"root": self._name, "parent": None, "max_model_len": self._engine.max_model_len}
        return _reply({"object": "list", "data": [card | limits]})

    async def _tokenize(self, http: web.Request) -> web.Response:
        request = api.parse(await http.read(), api.TokenizeRequest)
        self._check_model(request.model)
        if request.messages:
            tokens = await self._render(request)
        elif request.prompt is not None:
            tokens = await asyncio.to_thread(self._codec.encode, request.prompt, request.add_special_tokens)
        else:
            raise ApiError("Either `prompt` or `messages` is required.")
        return _reply({"count": len(tokens), "max_model_len": self._engine.max_model_len, "tokens": tokens})

    async def _chat(self, http: web.Request) -> web.Response:
        request = api.parse(await http.read(), api.ChatRequest)
        self._check_model(request.model)
        request.max_tokens = request.max_completion_tokens or request.max_tokens
        generation = await self._generate(await self._render(request), request, request.top_logprobs)
        choice = _choice(request, generation) | {
            "message": {"role": "assistant", "content": generation.text},
            "logprobs": api.chat_logprobs(generation.scores, self._codec) if request.logprobs else None,
        }
        envelope = self._envelope("chatcmpl", "chat.completion", generation)
        return _reply(envelope | {"choices": [choice]} | self._prompt_fields(request, generation))

    async def _completion(self, http: web.Request) -> web.Response:
        request = api.parse(await http.read(), api.CompletionRequest)
        self._check_model(request.model)
        prompt = request.prompt
        if isinstance(prompt, str):
            prompt = await asyncio.to_thread(self._codec.encode, prompt, request.add_special_tokens)
        generation = await self._generate(prompt, request, request.logprobs or 0)
        logprobs = None
        if request.logprobs is not None:
            by_id = request.return_tokens_as_token_ids
            logprobs = api.completion_logprobs(generation.scores, self._codec, by_id=by_id)
        choice = _choice(request, generation) | {"text": generation.text, "logprobs": logprobs}
        envelope = self._envelope("cmpl", "text_completion", generation)
        return _reply(envelope | {"choices": [choice | self._prompt_fields(request, generation)]})

    async def _update_weights(self, http: web.Request) -> web.Response:
        if not (http.remote and ipaddress.ip_address(http.remote).is_loopback):
            raise ApiError("Weights are updated from loopback only.", status=403)
        request = api.parse(await http.read(), api.UpdateWeightsRequest)
        folder, version = Path(request.model_path), str(request.weight_version)
        try:
            count = await asyncio.to_thread(self._engine.update_weights, folder, version)
        except ConfigError as error:
            raise ApiError(f"The weights are unchanged: {error}.", "model_path") from None
        return _reply({"success": True, "message": f"Updated {count} tensors."})

    def _check_model(self, name: str | None) -> None:
        if name and name != self._name:
            raise ApiError(f"The model `{name}` does not exist. Valid aliases: {self._name}.", "model", 404)

    async def _render(self, request: api.ChatRequest | api.TokenizeRequest) -> list[int]:
        try:
            return await asyncio.to_thread(
                self._codec.render, request.messages, request.tools, request.add_generation_prompt
            )
        except TemplateError as error:
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None

    async def _generate(self, prompt: list[int], request: api.GenerateRequest, top_logprobs: int) -> Generation:
        limit = self._engine.max_model_len
        if not prompt:
            raise ApiError("The prompt cannot be empty.", "prompt")
        if len(prompt) >= limit:
            raise ApiError(
                f"This model's maximum context length is {limit} tokens. However, your prompt contains "
                f"{len(prompt)} input tokens, which leaves no room for output.",
                "input_tokens",
            )
        if request.max_tokens and request.max_tokens > limit:
            raise ApiError(
                f"max_tokens={request.max_tokens} cannot be greater than max_model_len={limit}.", "max_tokens"
            )
        for token in (*prompt, *request.logit_bias):
            if not 0 <= token < self._engine.vocab_size:
                raise ApiError(f"Token id {token} is out of vocabulary.")
        max_tokens = min(request.max_tokens or limit, limit - len(prompt))
        generation = Generation(prompt, request, max_tokens, top_logprobs, request.prompt_logprobs)
        await self._engine.complete(generation)
        return generation

    def _prompt_fields(self, request: api.GenerateRequest, generation: Generation) -> Json:
        is_scored = request.prompt_logprobs is not None
        return {
            "prompt_token_ids": generation.prompt if request.return_token_ids else None,
            "prompt_logprobs": api.prompt_logprobs(generation.prompt_scores, self._codec) if is_scored else None,
        }

    def _envelope(self, id_prefix: str, kind: str, generation: Generation) -> Json:
        return {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self._name,
            "usage": {
                "prompt_tokens": len(generation.prompt),
                "completion_tokens": len(generation.output),
                "total_tokens": len(generation),
                "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            },
        }


def _choice(request: api.GenerateRequest, generation: Generation) -> Json:
    return {
        "index": 0,
        "finish_reason": generation.finish_reason,
        "stop_reason": generation.stop_reason,
        "token_ids": generation.output if request.return_token_ids else None,
        "weight_versions": api.weight_versions(generation.versions) if request.return_weight_versions else None,
    }


def _reply(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except web.HTTPError as error:
        refusal = ApiError(error.text or error.reason, status=error.status)
    except Exception as error:
        refusal = ApiError(repr(error), status=500)
    kind = _ERROR_TYPES.get(refusal.status, "BadRequestError")
    info = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.status}
    return _reply({"error": info}, refusal.status)
