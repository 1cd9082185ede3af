"""The routes that take token ids: vLLM's /v1/completions and /inference/v1/generate, and SGLang's /generate."""

import binascii
import io
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import RoutedExperts, Rows, Usage
from envserver.workers.errors import TokenError
from envserver.workers.inference.calls import ModelRequest, Tokens
from envserver.workers.inference.chat import extra_fields, sglang_adapter, stop_strings
from envserver.workers.inference.ids import ABSENT, Ids
from envserver.workers.inference.token_arrays import mask_array, top_arrays
from envserver.workers.inference.tokens import checked, decoded, finished, only
from envserver.workers.inference.versions import EngineSpan

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SGLANG_REQUEST_FIELDS = ("cache_salt", "extra_key", "priority", "routing_key", "routed_dp_rank", "custom_labels")
_SCALE_OUT_FIELDS = {
    *("cache_salt", "priority", "min_tokens", "ignore_eos", "stop_token_ids", "return_weight_versions"),
    *("chat_template_kwargs", "reasoning_effort", *_SAMPLING),
}


class Sampled(NamedTuple):
    tokens: Tokens
    finish_reason: str
    """Here alone, it may be "abort"."""
    experts: str | None
    """In base64."""
    versions: list[EngineSpan] | None
    arrays: list[Rows]


class _Logprobs(Struct, gc=False):
    token_logprobs: list[float]
    top_logprobs: Raw = ABSENT


class _Choice(Struct, gc=False):
    finish_reason: str | None = None
    token_ids: Ids | None = None
    prompt_token_ids: Raw = ABSENT
    logprobs: _Logprobs | None = None
    routed_experts: str | None = None
    weight_versions: list[EngineSpan] | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice]
    usage: Usage | None = None


_named_logprobs = msgspec.json.Decoder(list[dict[str, float]])


class Vllm:
    path = "/v1/completions"
    _decoder = msgspec.json.Decoder(_Completion)

    def __init__(self, endpoint: Endpoint, routed_experts: bool) -> None:
        self._context = endpoint.max_model_len or 0
        self._routed_experts = routed_experts

    def request(
        self, call: ModelRequest, prompt_ids: bytes, max_tokens: int | None, stop_ids: list[int]
    ) -> dict[str, Any]:
        max_tokens = max_tokens or self._context - len(prompt_ids) // 4  # on this route, none means 16
        body = _sampling_fields(call, max_tokens, stop_ids) | {
            "model": call.model,
            "prompt": call.ids_text.write(prompt_ids),
            "max_tokens": max_tokens,
            "logprobs": call.sampling.top_logprobs,
            "return_token_ids": True,
            "stream": False,
        }
        if call.sampling.top_logprobs:
            body["return_tokens_as_token_ids"] = True
        return body | {"routed_experts_prompt_start": max(0, call.inherited - 1)} if self._routed_experts else body

    def read(self, response: bytes, call: ModelRequest, prompt_ids: bytes) -> Sampled:
        completion = decoded(self._decoder, call.ids_text.shorten(response), "a completion")
        choice = only(completion.choices)
        reason = _ended(choice.finish_reason, choice.token_ids)
        if call.ids_text.read(choice.prompt_token_ids) != prompt_ids:
            raise TokenError("the engine did not read the prompt ids that it was sent")
        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
        tokens = checked(prompt_ids, choice.token_ids or [], logprobs, completion.usage)
        arrays = [mask_array(None, 0)] if call.sampling.sampling_mask else []
        if call.sampling.top_logprobs and choice.logprobs:
            named = decoded(_named_logprobs, bytes(choice.logprobs.top_logprobs), "a completion with top logprobs")
            tops = [[(value, _id_in(name)) for name, value in position.items()] for position in named]
            arrays += top_arrays(tops, call.sampling.top_logprobs, len(logprobs))
        return Sampled(tokens, reason, choice.routed_experts, choice.weight_versions, arrays)

    def experts(self, data: bytes, rows: int) -> RoutedExperts | None:
        import numpy as np  # few runs need it, and it takes 7 MB in each worker

        array = np.load(io.BytesIO(data), allow_pickle=False)
        fits = array.ndim > 1 and len(array) == rows and array.size
        return RoutedExperts(bytearray(array.tobytes()), array.dtype.str, list(array.shape)) if fits else None


class _Entry(Struct, gc=False):
    logprob: float


class _EntryWithTop(_Entry, gc=False):
    top_logprobs: Raw = ABSENT


EntryT = TypeVar("EntryT", bound=_Entry)


class _Entries(Struct, Generic[EntryT], gc=False):
    content: list[EntryT]


class _Candidate(Struct, gc=False):
    logprob: float
    token_id: int | None = None
    token: str = ""
    """Before vLLM 0.32, the id is in here."""


class _TokensChoice(Struct, Generic[EntryT], gc=False):
    finish_reason: str | None = None
    token_ids: Ids | None = None
    logprobs: _Entries[EntryT] | None = None
    routed_experts: str | None = None
    sampling_mask: list[Ids] | None = None
    weight_versions: list[EngineSpan] | None = None


class _Tokens(Struct, Generic[EntryT], gc=False):
    choices: list[_TokensChoice[EntryT]]
    usage: Usage


class VllmScaleOut(Vllm):
    """The route that --enable-scale-out adds. It does not send the prompt back, and has versions and masks."""

    path = "/inference/v1/generate"
    _tokens_decoder = msgspec.json.Decoder(_Tokens[_Entry])
    _with_top_decoder = msgspec.json.Decoder(_Tokens[_EntryWithTop])
    _candidates_decoder = msgspec.json.Decoder(list[_Candidate])

    @staticmethod
    def takes(call: ModelRequest) -> bool:
        """Whether the call has no field that only the OpenAI-style route would understand."""
        has_format = call.options and call.options.get("response_format")
        return not has_format and call.sampling.extra_body.keys() <= _SCALE_OUT_FIELDS

    def request(
        self, call: ModelRequest, prompt_ids: bytes, max_tokens: int | None, stop_ids: list[int]
    ) -> dict[str, Any]:
        max_tokens = max_tokens or self._context - len(prompt_ids) // 4
        sampling, top = _sampling_fields(call, max_tokens, stop_ids), call.sampling.top_logprobs
        sampling |= {"max_tokens": max_tokens, "logprobs": top and top + 1}  # the sampled token takes one place
        sampling.pop("return_weight_versions", None)
        if self._routed_experts:
            sampling["routed_experts_prompt_start"] = max(0, call.inherited - 1)
        body = {name: sampling.pop(name) for name in ("cache_salt", "priority") if name in sampling}
        return body | {"model": call.model, "token_ids": call.ids_text.write(prompt_ids), "sampling_params": sampling}

    def read(self, response: bytes, call: ModelRequest, prompt_ids: bytes) -> Sampled:
        decoder: Any = self._with_top_decoder if call.sampling.top_logprobs else self._tokens_decoder
        reply = decoded(decoder, response, "a generation")
        choice = only(reply.choices)
        reason = _ended(choice.finish_reason, choice.token_ids)
        entries = choice.logprobs.content if choice.logprobs else []
        tokens = checked(prompt_ids, choice.token_ids or [], [entry.logprob for entry in entries], reply.usage)
        arrays = [mask_array(choice.sampling_mask, len(entries))] if call.sampling.sampling_mask else []
        if call.sampling.top_logprobs:
            arrays += top_arrays([*map(self._candidates, entries)], call.sampling.top_logprobs, len(entries))
        return Sampled(tokens, reason, choice.routed_experts, choice.weight_versions, arrays)

    def _candidates(self, entry: _EntryWithTop) -> list[tuple[float, int]]:
        listed = decoded(self._candidates_decoder, bytes(entry.top_logprobs), "a generation with top logprobs")
        return [(each.logprob, _id_in(each.token) if each.token_id is None else each.token_id) for each in listed]


class _Finish(Struct, gc=False):
    type: str


class _MetaInfo(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    finish_reason: _Finish | None = None
    output_token_logprobs: list[tuple[float, int, Any]] = []
    output_top_logprobs: list[list[tuple[float | None, int, Any]] | None] | None = None
    output_token_sampling_mask: list[Ids] | None = None
    routed_experts: str | None = None
    weight_versions: list[EngineSpan] | None = None


class _Generated(Struct, gc=False):
    meta_info: _MetaInfo
    output_ids: Ids | None = None


class Sglang:
    path = "/generate"
    _decoder = msgspec.json.Decoder(_Generated)

    def __init__(self, endpoint: Endpoint, routed_experts: bool) -> None:
        self._endpoint = endpoint
        self._routed_experts = routed_experts

    def request(
        self, call: ModelRequest, prompt_ids: bytes, max_tokens: int | None, stop_ids: list[int]
    ) -> dict[str, Any]:
        if self._endpoint.is_routed and not max_tokens:  # the router drops a null, and then 128 applies
            max_tokens = (self._endpoint.max_model_len or 0) - len(prompt_ids) // 4
        sampling = _sampling_fields(call, max_tokens, stop_ids)
        sampling |= {"max_new_tokens": max_tokens, "top_k": call.sampling.top_k or -1}
        for name, its_name in (("seed", "sampling_seed"), ("min_tokens", "min_new_tokens")):
            if name in sampling:
                sampling[its_name] = sampling.pop(name)
        if (wanted := sampling.pop("response_format", None)) and wanted.get("type") != "text":
            schema = wanted.get("json_schema", {}).get("schema", {"type": "object"})
            sampling["json_schema"] = msgspec.json.encode(schema).decode()
        body = {name: sampling.pop(name) for name in _SGLANG_REQUEST_FIELDS if name in sampling}
        if self._endpoint.is_routed and "cache_salt" in body:  # it drops that too, but passes this on
            body["extra_key"] = f"{body.pop('cache_salt')}{body.get('extra_key', '')}"
        body |= sglang_adapter(call.model, self._endpoint) | {
            "input_ids": call.ids_text.write(prompt_ids),
            "sampling_params": sampling,
            "return_logprob": True,
            "stream": False,
        }
        if call.sampling.top_logprobs:
            body["top_logprobs_num"] = call.sampling.top_logprobs
        if call.sampling.sampling_mask:
            body["return_sampling_mask"] = True
        if self._routed_experts:
            body |= {"return_routed_experts": True, "routed_experts_start_len": max(0, call.inherited - 1)}
        return body

    def read(self, response: bytes, call: ModelRequest, prompt_ids: bytes) -> Sampled:
        generated = decoded(self._decoder, response, "a generation")
        meta = generated.meta_info
        reason = _ended(meta.finish_reason.type if meta.finish_reason else None, meta.output_token_logprobs)
        ids = [entry[1] for entry in meta.output_token_logprobs]
        if generated.output_ids not in (None, ids) or min(ids, default=0) < 0:
            raise TokenError("the reply's token ids are not those of its logprobs")
        logprobs = [entry[0] for entry in meta.output_token_logprobs]
        tokens = checked(prompt_ids, ids, logprobs, Usage(meta.prompt_tokens, meta.completion_tokens))
        arrays = [mask_array(meta.output_token_sampling_mask, len(ids))] if call.sampling.sampling_mask else []
        if call.sampling.top_logprobs:
            tops = [[entry[:2] for entry in position] for position in meta.output_top_logprobs or () if position]
            arrays += top_arrays(tops, call.sampling.top_logprobs, len(ids))
        return Sampled(tokens, reason, meta.routed_experts, meta.weight_versions, arrays)

    def experts(self, data: bytes, rows: int) -> RoutedExperts | None:
        width, spare = divmod(len(data), rows * 4)  # it sends no shape, so layers and top-k stay one axis
        return RoutedExperts(bytearray(data), "<i4", [rows, width]) if width and not spare else None


def read_experts(route: Vllm | Sglang, sampled: Sampled, inherited: int) -> RoutedExperts:
    if not sampled.experts:
        raise TokenError("the reply has no routed experts: start the engine with them enabled", retryable=False)
    rows = (len(sampled.tokens.prompt_ids) + len(sampled.tokens.sampled_ids)) // 4 - max(1, inherited)
    try:
        experts = route.experts(binascii.a2b_base64(sampled.experts), rows)
    except (ValueError, EOFError) as error:
        raise TokenError(f"the reply's routed experts cannot be read: {error}") from None
    if experts is None:
        raise TokenError(f"the reply's routed experts are not the {rows} rows that its tokens need")
    return experts


def _id_in(name: str) -> int:
    if not (digits := name.removeprefix("token_id:")).isdecimal():
        raise TokenError("the reply's top logprobs do not name their tokens by id", retryable=False)
    return int(digits)


def _ended(reason: str | None, sampled: list[Any] | None) -> str:
    return "abort" if reason == "abort" and sampled else finished(reason)


def _sampling_fields(call: ModelRequest, max_tokens: int | None, stop_ids: list[int]) -> dict[str, Any]:
    sampling, options = call.sampling, call.options or {}
    given = {"response_format": options.get("response_format"), "stop": stop_strings(call)}
    fields = {name: value for name, value in given.items() if value}
    if sampling.extra_body:
        fields |= extra_fields(sampling, max_tokens)
        for name in ("chat_template_kwargs", "reasoning_effort"):  # the renderer has used them
            fields.pop(name, None)
    fields |= {name: getattr(sampling, name) for name in _SAMPLING}
    if sampling.seed is not None:
        fields["seed"] = sampling.seed
    ends = [] if fields.get("ignore_eos") else stop_ids
    return fields | {"n": 1, "stop_token_ids": [*ends, *(fields.get("stop_token_ids") or ())]}
