"""Learns what an endpoint serves and which routes it has, by asking it for one token."""

import asyncio
import re
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import ConfigError, HostError, InferenceError
from envserver.workers.inference import chat
from envserver.workers.inference.calls import ContextOverflow, ModelRequest
from envserver.workers.inference.http import Http, HttpFailure
from envserver.workers.options import nearest

GREETING = [{"role": "user", "content": "Hi"}]
_PROBE_TIMEOUT = 60.0
_LISTING_TIMEOUT = 10.0
_CONFIRM_TIMEOUT = 3.0
_SAMPLED_SO_FAR = re.compile(rb"^vllm:generation_tokens_total\b.*", re.MULTILINE)
_ROUTER = "local"
"""The owner that SGLang's router gives its models."""
_ONE_TOKEN = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
_FAR_TOO_LONG = {"input_ids": [0], "sampling_params": {"max_new_tokens": 2**30}}
_CONTEXT_IN_REFUSAL = re.compile(r"context length of (\d+) tokens.*: (\d+) tokens from the input")


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class Prober:
    def __init__(self, config: RolloutConfig, http: Http, headers: dict[str, str]) -> None:
        self.url = next(iter(config.inference_urls), "")
        """A replica that has answered."""
        self.greeting_ids = b""
        """How the engine rendered GREETING."""
        self.base_models = 1
        """How many models it lists that are not adapters."""
        self._config = config
        self._http = http
        self._headers = headers

    async def discover(self) -> Endpoint:
        """Replicas that are not up yet may come later. One that is up must serve what the others do."""
        deadline, urls = time.monotonic() + self._config.inference.startup_wait, self._config.inference_urls
        while True:
            found = await asyncio.gather(*map(self._examine, urls), return_exceptions=True)
            endpoints = {url: each for url, each in zip(urls, found, strict=True) if isinstance(each, Endpoint)}
            errors = [each for each in found if isinstance(each, BaseException)]
            lasting = [error for error in errors if not (isinstance(error, InferenceError) and error.retryable)]
            if lasting or (not endpoints and time.monotonic() >= deadline):
                problem = self._explain((lasting or errors)[0])
                raise ConfigError(f"cannot use the inference server (--inference-url): {problem}")
            if len({replace(endpoint, tokenizer="") for endpoint in endpoints.values()}) > 1:
                raise ConfigError(f"the inference servers (--inference-url) are not alike: {[*endpoints.values()]}")
            for self.url, endpoint in endpoints.items():
                return endpoint
            await asyncio.sleep(0.5)

    async def confirm(self, endpoint: Endpoint) -> Endpoint:
        """Raises if this host is refused, as for a missing key. A server that is down or busy may come later."""
        for url in self._config.inference_urls:
            try:
                await asyncio.wait_for(self.probe(url, endpoint), _CONFIRM_TIMEOUT)
                self.url = url
            except (HttpFailure, TimeoutError) as failure:
                if _is_key_refused(failure):
                    problem = self._explain(failure)
                    raise ConfigError(f"the inference server refuses this host's key: {problem}") from None
        return endpoint

    async def probe(self, url: str, endpoint: Endpoint) -> bytes:
        """Ask for one token, by a route that rollouts use."""
        if endpoint.ids_need_token_in:
            return await self.send(f"{url.removesuffix('/v1')}/generate", _ONE_TOKEN)
        # OpenAI's reasoning models refuse a limit that leaves no room for an answer.
        max_tokens = 1 if endpoint.extended else 256
        body = chat.request_body(ModelRequest(endpoint.model, GREETING, Sampling()), endpoint, max_tokens)
        return await self.send(f"{url}/chat/completions", body)

    async def send(self, url: str, body: dict[str, Any]) -> bytes:
        """Send a request that is no rollout's."""
        return await self._http.send(url, body, self._headers | {"X-Envserver-Probe": "1"}, _PROBE_TIMEOUT)

    async def is_sampling(self, root: str, endpoint: Endpoint, seconds: float) -> bool:
        """Whether the engine's own records show, within `seconds`, that it is sampling. Not every engine has any."""
        try:
            if endpoint.engine == "sglang":
                await self._http.send(f"{root}/health_generate", None, self._headers, seconds)
                return True
            before = _SAMPLED_SO_FAR.findall(await self._http.send(f"{root}/metrics", None, self._headers, seconds / 4))
            await asyncio.sleep(seconds / 2)
            after = _SAMPLED_SO_FAR.findall(await self._http.send(f"{root}/metrics", None, self._headers, seconds / 4))
        except HttpFailure:
            return False
        except HostError:  # it cannot be asked, which is nothing against it
            return True
        return before != after

    async def sglang_settings(self, url: str) -> dict[str, Any]:
        """Return what SGLang says of its model, or nothing."""
        try:
            path = f"{url.removesuffix('/v1')}/get_model_info"
            response = await self._http.send(path, None, self._headers, _LISTING_TIMEOUT)
            return msgspec.json.decode(response, type=dict[str, Any])
        except (HttpFailure, msgspec.DecodeError):
            return {}

    async def _examine(self, url: str) -> Endpoint:
        model, base = await self._choose_model(url)
        engine = "sglang" if model.owned_by == "sglang" else "vllm"
        endpoint = Endpoint(model.id, True, True, base.max_model_len, engine, base.id, base.root or base.id)
        # SGLang's chat route has no ids in older versions, or behind the router. With no tokenizer, it fails.
        may_generate = model.owned_by in ("sglang", _ROUTER) and self._config.inference.client != "chat"
        by_generate = replace(endpoint, engine="sglang", ids_need_token_in=True, is_routed=model.owned_by == _ROUTER)
        try:
            endpoint = await self._examine_chat(url, endpoint)
        except HttpFailure as failure:
            if not (may_generate and failure.status and await self._generates(url, by_generate)):
                raise
            endpoint = by_generate
        if may_generate and not endpoint.token_ids and await self._generates(url, by_generate):
            endpoint = by_generate
        if endpoint.is_routed:
            endpoint = replace(endpoint, max_model_len=await self._routed_context(url))
        if endpoint.engine == "sglang":  # it lists a model under its served name alone
            tokenizer = (await self.sglang_settings(url)).get("tokenizer_path")
            return replace(endpoint, tokenizer=str(tokenizer or endpoint.tokenizer))
        return endpoint

    async def _examine_chat(self, url: str, endpoint: Endpoint) -> Endpoint:
        try:
            self.greeting_ids, is_sglang = chat.read_probe(await self.probe(url, endpoint))
        except HttpFailure as failure:
            if failure.status not in (400, 422):
                raise
            endpoint = replace(endpoint, token_ids=False, extended=False)
            await self.probe(url, endpoint)
            return endpoint
        return replace(endpoint, token_ids=bool(self.greeting_ids), engine="sglang" if is_sglang else endpoint.engine)

    async def _generates(self, url: str, endpoint: Endpoint) -> bool:
        try:
            return b'"output_token_logprobs"' in await self.probe(url, endpoint)
        except (HttpFailure, ContextOverflow):
            return False

    async def _routed_context(self, url: str) -> int:
        """Learn the context length, which the router does not list, from the refusal of a request that is too long."""
        try:
            await self.send(f"{url.removesuffix('/v1')}/generate", _FAR_TOO_LONG)
        except ContextOverflow as refusal:
            if found := _CONTEXT_IN_REFUSAL.search(str(refusal)):
                return int(found[1]) - int(found[2]) + 1  # less what speculative decoding keeps back
        raise InferenceError("SGLang's router hides the context length; name its workers, as A,B", retryable=False)

    async def _choose_model(self, url: str) -> tuple[_Model, _Model]:
        """The model to sample from, and its base: itself, unless it is a LoRA adapter."""
        wanted = self._config.model
        try:
            listing = await self._http.send(f"{url}/models", None, self._headers, _LISTING_TIMEOUT)
            models = {model.id: model for model in msgspec.json.decode(listing, type=_Models).data}
        except (HttpFailure, msgspec.DecodeError) as error:
            if (isinstance(error, HttpFailure) and error.retryable) or (wanted is None and _is_key_refused(error)):
                raise
            if wanted is None:
                raise InferenceError(
                    f"it lists no models, so name one with --model ({error})", retryable=False
                ) from None
            models = {}
        if wanted is None and len(models) != 1:
            raise InferenceError(f"it lists {len(models)} models; with --model, {nearest('', models)}", retryable=False)
        self.base_models = len({model.root or model.id for model in models.values() if not model.parent})
        # The probe decides: gateways serve more than they list, and SGLang calls an adapter BASE:NAME.
        name = wanted or next(iter(models))
        model = models.get(name) or _Model(name, parent=name.partition(":")[0])
        return model, models.get(model.parent or "", model)

    def _explain(self, error: BaseException) -> str:
        if not _is_key_refused(error):
            return str(error)
        variable = self._config.inference.api_key_var
        return f"{f'check the key in {variable}' if self._headers else f'set {variable} to its API key'} ({error})"


def _is_key_refused(error: BaseException) -> bool:
    return isinstance(error, HttpFailure) and error.status in (401, 403)
