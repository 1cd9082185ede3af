"""Chat completions: the request that asks for token ids, and decoders that name only the fields we need."""

import json
from typing import Any

import msgspec
from msgspec import Raw, Struct

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message, Usage
from envserver.protocol.request import FIXED_FIELDS, SAMPLING_FIELDS, Sampling
from envserver.workers.errors import TokenError
from envserver.workers.inference.calls import Attempt, Generation, ModelRequest
from envserver.workers.inference.ids import ABSENT, Ids, IdsText
from envserver.workers.inference.tokens import checked, decoded, finished, only
from envserver.workers.inference.versions import EngineSpan

_NEUTRAL_EXTENSIONS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_GRAMMAR_FIELDS = {
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "regex", "ebnf", "structural_tag", "grammar"),
}


class _Logprob(Struct, gc=False):
    logprob: float


class _Logprobs(Struct, gc=False):
    content: list[_Logprob] | None = None


class _Function(Struct, gc=False):
    name: str
    arguments: Any = ""

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, str):  # some servers send the object itself, or null for none
            self.arguments = json.dumps({} if self.arguments is None else self.arguments, ensure_ascii=False)


class _ToolCall(Struct, gc=False):
    id: str
    function: _Function
    type: str = "function"


class _Reply(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct, gc=False):
    message: _Reply
    finish_reason: str | None = None
    token_ids: Ids | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[EngineSpan] | None = None
    # SGLang's places for the ids.
    prompt_token_ids: Raw = ABSENT
    response_token_ids: Ids | None = None


class _Metadata(Struct, gc=False):
    weight_versions: list[EngineSpan] | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice]
    prompt_token_ids: Raw = ABSENT
    usage: Usage | None = None
    metadata: _Metadata | None = None
    """SGLang's place for the weight versions."""


_decoder = msgspec.json.Decoder(_Completion)


class ChatRoute:
    """Chat completions for the policy: the engine renders the prompt, and sends back its ids."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = msgspec.structs.replace(endpoint, token_ids=False) if endpoint.ids_need_token_in else endpoint

    def url(self, base_url: str, attempt: Attempt) -> str:
        return f"{base_url}/chat/completions"

    def body(self, attempt: Attempt, max_tokens: int | None) -> dict[str, Any]:
        return request_body(attempt.request, self._endpoint, max_tokens)

    async def read(self, response: bytes, attempt: Attempt) -> Generation:
        call, generation = attempt.request, _read(response, attempt, token_ids=self._endpoint.token_ids)
        generation.is_constrained = has_grammar(call) or (bool(call.tools) and _forces_tool_call(call))
        return generation


class UntrainedRoute:
    """Chat completions for a judge or a simulated user: no ids, and the endpoint's own sampling defaults."""

    def __init__(self, extended: bool) -> None:
        self._max_tokens_field = "max_tokens" if extended else "max_completion_tokens"

    def url(self, base_url: str, attempt: Attempt) -> str:
        return f"{base_url}/chat/completions"

    def body(self, attempt: Attempt, max_tokens: int | None) -> dict[str, Any]:
        request = attempt.request
        salt = request.sampling.extra_body.get("cache_salt")
        given = {self._max_tokens_field: max_tokens, "tools": request.tools, "cache_salt": salt}
        given |= (request.options or {}) | {"model": request.model, "messages": request.messages}
        return {name: value for name, value in given.items() if value is not None}

    async def read(self, response: bytes, attempt: Attempt) -> Generation:
        return _read(response, attempt, token_ids=False)


def request_body(call: ModelRequest, endpoint: Endpoint, max_tokens: int | None) -> dict[str, Any]:
    sampling, extended = call.sampling, endpoint.extended
    body = dict(call.options) if call.options else {}
    if sampling.extra_body:
        body |= extra_fields(sampling, max_tokens)
    body |= {
        "model": call.model,
        "messages": call.messages,
        "n": 1,
        "stream": False,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
    for name, neutral in _NEUTRAL_EXTENSIONS.items():
        if (value := getattr(sampling, name)) != neutral or extended:
            body[name] = value
    if endpoint.token_ids:
        body["logprobs"] = body["return_token_ids"] = True
    if max_tokens is not None:
        body["max_tokens" if extended else "max_completion_tokens"] = max_tokens
    if sampling.seed is not None:
        body["seed"] = sampling.seed
    if "stop" in body or sampling.stop is not None:
        body["stop"] = stop_strings(call)
    if call.tools:
        body["tools"] = call.tools
    if endpoint.engine == "sglang":
        body |= {"top_k": sampling.top_k or -1} | sglang_adapter(call.model, endpoint)
    return body


def extra_fields(sampling: Sampling, max_tokens: int | None) -> dict[str, Any]:
    """Return `extra_body`, less the fields that only repeat a value of ours."""
    ours = FIXED_FIELDS.keys() | SAMPLING_FIELDS
    fields = {name: value for name, value in sampling.extra_body.items() if name not in ours}
    if max_tokens and isinstance(fields.get("min_tokens"), int):  # a limit may have lowered the maximum
        fields["min_tokens"] = min(fields["min_tokens"], max_tokens)
    return fields


def stop_strings(call: ModelRequest) -> str | list[str] | None:
    """Return the trainer's stop strings, or else the agent's, without empty ones, which vLLM refuses."""
    stop = call.sampling.stop if call.sampling.stop is not None else (call.options or {}).get("stop")
    return ([each for each in stop if each] if isinstance(stop, list) else stop) or None


def has_grammar(call: ModelRequest) -> bool:
    """Whether a call has the engine mask the tokens that a format does not allow."""
    if not call.options and not call.sampling.extra_body:
        return False
    fields = (call.options or {}) | call.sampling.extra_body
    wanted = fields.get("response_format")
    return (isinstance(wanted, dict) and wanted.get("type") != "text") or any(map(fields.get, _GRAMMAR_FIELDS))


def _forces_tool_call(call: ModelRequest) -> bool:
    choice = call.sampling.extra_body.get("tool_choice") or (call.options or {}).get("tool_choice") or "auto"
    if choice == "auto":
        return any(isinstance(its := tool.get("function"), dict) and its.get("strict") for tool in call.tools or ())
    return choice != "none"


def sglang_adapter(model: str, endpoint: Endpoint) -> dict[str, str]:
    """Return the field that selects a LoRA adapter. Given only its name as `model`, SGLang uses the base model."""
    return {} if model == endpoint.base_model else {"lora_path": model.removeprefix(f"{endpoint.base_model}:")}


def read_probe(response: bytes) -> tuple[bytes, bool]:
    """Return the prompt's ids, if the reply has all that training needs, and whether it is in SGLang's shape."""
    completion = decoded(_decoder, response, "a chat completion")
    choice = only(completion.choices)
    prompt_ids = IdsText().read(choice.prompt_token_ids or completion.prompt_token_ids)
    is_whole = (choice.token_ids or choice.response_token_ids) and choice.logprobs
    return prompt_ids if is_whole else b"", choice.response_token_ids is not None


def _read(response: bytes, attempt: Attempt, *, token_ids: bool) -> Generation:
    call = attempt.request
    completion = decoded(_decoder, call.ids_text.shorten(response), "a chat completion")
    choice = only(completion.choices)
    reason = finished(choice.finish_reason)
    if not token_ids:
        usage = completion.usage or Usage()
        return Generation(_message(choice.message), reason, usage, versions=[(attempt.version, 0, 0)])
    if choice.logprobs is None or choice.logprobs.content is None:
        raise TokenError("the reply has no logprobs")
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    prompt_ids = call.ids_text.read(choice.prompt_token_ids or completion.prompt_token_ids)
    tokens = checked(prompt_ids, choice.token_ids or choice.response_token_ids or [], logprobs, completion.usage)
    usage = Usage(len(prompt_ids) // 4, len(logprobs))
    reported = choice.weight_versions or (completion.metadata.weight_versions if completion.metadata else None)
    versions = attempt.labels.spans(reported, len(logprobs), attempt.version)
    return Generation(_message(choice.message), reason, usage, tokens, versions=versions)


def _message(reply: _Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.content or ""}
    if reasoning := reply.reasoning or reply.reasoning_content:
        message["reasoning_content"] = reasoning
    if reply.tool_calls:
        message["tool_calls"] = msgspec.to_builtins(reply.tool_calls)
    return message
