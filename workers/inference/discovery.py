"""Learns what an endpoint serves and can do, by asking it for one token."""

import asyncio
import re
import time

import msgspec
from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import ConfigError, InferenceError
from envserver.workers.inference import chat
from envserver.workers.inference.calls import ModelRequest
from envserver.workers.inference.http import Http, HttpFailure
from envserver.workers.options import nearest

GREETING = [{"role": "user", "content": "Hi"}]
_PROBE_TIMEOUT = 60.0
_LISTING_TIMEOUT = 10.0
_CONFIRM_TIMEOUT = 3.0
_SAMPLED_SO_FAR = re.compile(rb"^vllm:generation_tokens_total\b.*", re.MULTILINE)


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
        self.greeting_ids = b""
        """How the engine rendered GREETING."""
        self._config = config
        self._http = http
        self._headers = headers

    async def discover(self) -> Endpoint:
        """Replicas that are not up yet may come later. One that is up must serve what the others do."""
        deadline = time.monotonic() + self._config.inference.startup_wait
        while True:
            found = await asyncio.gather(*map(self._examine, self._config.inference_urls), return_exceptions=True)
            endpoints = [each for each in found if isinstance(each, Endpoint)]
            errors = [each for each in found if isinstance(each, BaseException)]
            lasting = [error for error in errors if not (isinstance(error, InferenceError) and error.retryable)]
            if lasting or (not endpoints and time.monotonic() >= deadline):
                raise ConfigError(f"cannot use the inference server (--inference-url): {(lasting or errors)[0]}")
            if len({replace(endpoint, tokenizer="") for endpoint in endpoints}) > 1:
                raise ConfigError(f"the inference servers (--inference-url) are not alike: {endpoints}")
            if endpoints:
                return endpoints[0]
            await asyncio.sleep(0.5)

    async def confirm(self, endpoint: Endpoint) -> Endpoint:
        """Raises if this host is refused, as for a missing key. A server that is down or busy may come later."""
        for url in self._config.inference_urls:
            try:
                await asyncio.wait_for(self.probe(url, endpoint), _CONFIRM_TIMEOUT)
            except (HttpFailure, TimeoutError) as failure:
                if isinstance(failure, HttpFailure) and failure.status in (401, 403):
                    raise ConfigError(f"the inference server refuses this host's key: {failure}") from None
        return endpoint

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
        return before != after

    async def _examine(self, url: str) -> Endpoint:
        model, base = await self._choose_model(url)
        endpoint = Endpoint(model.id, True, True, base.max_model_len, "vllm", base.id, base.root or base.id)
        if model.owned_by == "sglang":
            endpoint = replace(endpoint, engine="sglang")
        try:
            self.greeting_ids, is_sglang = chat.read_probe(await self.probe(url, endpoint))
        except HttpFailure as failure:
            if failure.status not in (400, 422):
                raise
            endpoint = replace(endpoint, token_ids=False, extended=False)
            await self.probe(url, endpoint)
            return endpoint
        return replace(endpoint, token_ids=bool(self.greeting_ids), engine="sglang" if is_sglang else endpoint.engine)

    async def _choose_model(self, url: str) -> tuple[_Model, _Model]:
        """The model to sample from, and its base: itself, unless it is a LoRA adapter."""
        wanted = self._config.model
        try:
            listing = await self._http.send(f"{url}/models", None, self._headers, _LISTING_TIMEOUT)
            models = {model.id: model for model in msgspec.json.decode(listing, type=_Models).data}
        except (HttpFailure, msgspec.DecodeError) as error:
            if isinstance(error, HttpFailure) and error.retryable:
                raise
            if wanted is None:
                raise InferenceError(
                    f"it lists no models, so name one with --model ({error})", retryable=False
                ) from None
            models = {}
        if wanted is None and len(models) != 1:
            raise InferenceError(f"it lists {len(models)} models; with --model, {nearest('', models)}", retryable=False)
        # The probe decides: gateways serve more than they list, and SGLang calls an adapter BASE:NAME.
        name = wanted or next(iter(models))
        model = models.get(name) or _Model(name, parent=name.partition(":")[0])
        return model, models.get(model.parent or "", model)

    async def probe(self, url: str, endpoint: Endpoint) -> bytes:
        # OpenAI's reasoning models refuse a limit that leaves no room for an answer.
        max_tokens = 1 if endpoint.extended else 256
        body = chat.request_body(ModelRequest(endpoint.model, GREETING, Sampling()), endpoint, max_tokens)
        return await self._http.send(
            f"{url}/chat/completions", body, self._headers | {"X-Envserver-Probe": "1"}, _PROBE_TIMEOUT
        )
