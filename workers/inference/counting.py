"""A chat prompt's length before it is sent: from the engine's /tokenize, or else an estimate."""

import msgspec

from envserver.protocol.catalog import Endpoint
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import ContextOverflow, Earlier, ModelRequest
from envserver.workers.inference.http import Http, HttpFailure
from envserver.workers.inference.replicas import Replicas
from envserver.workers.inference.tokens import decoded

_TIMEOUT = 30.0
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort", "add_special_tokens")
_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000


class _Tokenized(msgspec.Struct, gc=False):
    tokens: msgspec.Raw


_decoder = msgspec.json.Decoder(_Tokenized)


class Counter:
    """Prepares chat requests, by asking the engine for the prompt's ids."""

    def __init__(self, http: Http, headers: dict[str, str], endpoint: Endpoint, replicas: Replicas) -> None:
        self._http = http
        self._headers = headers
        self._replicas = replicas
        self._has_route = endpoint.token_ids

    async def prepare(self, call: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        """Add the prompt's ids if the engine gives them. Whatever is wrong, the call itself will say so."""
        if not self._has_route:
            return call
        root = self._replicas.choose(call.session_id).root
        extra = call.sampling.extra_body
        body = {"model": call.model, "messages": call.messages, "tools": call.tools or None}
        body |= {name: extra[name] for name in _TEMPLATE_FIELDS if name in extra}
        try:
            response = await self._http.send(f"{root}/tokenize", body, self._headers, _TIMEOUT)
            response = call.ids_text.shorten(response, b"tokens")
            ids = call.ids_text.read(decoded(_decoder, response, "a list of tokens").tokens)
            return msgspec.structs.replace(call, prompt_ids=ids or None)
        except (InferenceError, ContextOverflow) as error:
            # A 404 that names the model is about this call's adapter, not about the route.
            if isinstance(error, HttpFailure) and error.status in (404, 405) and call.model not in str(error):
                self._has_route = False
            return call


def estimate(call: ModelRequest) -> int:
    return -(-(_size(call.messages) + _size(call.tools or ())) // _BYTES_PER_TOKEN)


def _size(value: object) -> int:
    if isinstance(value, dict):
        is_image = value.get("type") == "image_url"
        return _TOKENS_PER_IMAGE * _BYTES_PER_TOKEN if is_image else _size(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(str(value).encode(errors="replace"))
