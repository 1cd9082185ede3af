"""The part of vLLM's request and response shapes that the embedded model speaks."""

from itertools import groupby
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from envserver._embedded.sampling import SamplingParams, Scored
from envserver._embedded.text import Message, TextCodec

Json = dict[str, Any]
T = TypeVar("T")
_Top = Annotated[int, Meta(ge=0, le=20)]
_Length = Annotated[int, Meta(ge=1)]

# Options of vLLM's that would change the answer, with the values that leave it alone.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "n": (1,),
    "echo": (False,),
    "min_tokens": (0,),
    "continue_final_message": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class GenerateRequest(SamplingParams, kw_only=True):
    model: str | None = None
    max_tokens: _Length | None = None
    prompt_logprobs: _Top | None = None
    return_token_ids: bool = False
    return_weight_versions: bool = False


class ChatRequest(GenerateRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0


class CompletionRequest(GenerateRequest, kw_only=True):
    prompt: str | list[int]
    max_tokens: _Length | None = 16
    add_special_tokens: bool = True
    logprobs: _Top | None = None
    return_tokens_as_token_ids: bool = False


class TokenizeRequest(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] = []
    tools: list[Json] | None = None
    add_generation_prompt: bool = True


class UpdateWeightsRequest(msgspec.Struct):
    model_path: Annotated[str, Meta(min_length=1)]
    weight_version: str | int = "default"


def parse(body: bytes, kind: type[T]) -> T:
    """Decodes a request's body. Unknown fields are ignored, and null means the default."""
    try:
        given = msgspec.json.decode(body, type=Json)
        fields = {name: value for name, value in given.items() if value is not None}
        request = msgspec.convert(fields, kind, strict=False, str_keys=True)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(str(error)) from None
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise ApiError(f"The embedded model does not support this value of `{name}`; leave it out.", name)
    return request


def weight_versions(versions: list[str]) -> list[Json]:
    spans, end = [], 0
    for version, tokens in groupby(versions):
        start, end = end, end + len(list(tokens))
        spans.append({"version": version, "start": start, "end": end})
    return spans


def chat_logprobs(scores: list[Scored], codec: TextCodec) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text = codec.decode([token])
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    return {
        "content": [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*item) for item in scored.top.items()]}
            for scored in scores
        ]
    }


def completion_logprobs(scores: list[Scored], codec: TextCodec, *, by_id: bool) -> Json:
    def name(token: int) -> str:
        return f"token_id:{token}" if by_id else codec.decode([token])

    texts = [name(scored.token) for scored in scores]
    offsets = [0]
    for text in texts[:-1]:
        offsets.append(offsets[-1] + len(text))
    return {
        "text_offset": offsets,
        "token_logprobs": [scored.logprob for scored in scores],
        "tokens": texts,
        "top_logprobs": [
            {name(token): logprob for token, logprob in ({scored.token: scored.logprob} | scored.top).items()}
            for scored in scores
        ],
    }


def prompt_logprobs(scores: list[Scored], codec: TextCodec) -> list[dict[int, Json] | None]:
    def entry(token: int, logprob: float, rank: int) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": codec.decode([token])}

    positions: list[dict[int, Json] | None] = [None]  # nothing predicts the first token
    for scored in scores:
        top = {token: entry(token, logprob, rank) for rank, (token, logprob) in enumerate(scored.top.items(), 1)}
        positions.append({scored.token: entry(scored.token, scored.logprob, scored.rank)} | top)
    return positions
