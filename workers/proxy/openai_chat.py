"""OpenAI's Chat Completions."""

import time
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from envserver.protocol.output import Message, Usage
from envserver.workers.inference.calls import Generation
from envserver.workers.proxy import conversation
from envserver.workers.proxy.conversation import Choices, Part, Refusal
from envserver.workers.proxy.dialect import Caller, Exchange, Json, event, new_id
from envserver.workers.proxy.history import Shape


class _Text(Struct, tag="text"):
    text: str


class _Url(Struct):
    url: str
    detail: str | None = None


class _Image(Struct, tag="image_url"):
    image_url: _Url | str


class _Arguments(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    id: str
    function: _Arguments


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Image] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    function: _Function


class _Schema(Struct):
    name: str
    schema: dict[str, Any]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Request(Struct):
    messages: list[Raw]
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class OpenAIChat(Exchange):
    def __init__(self, body: bytes, caller: Caller) -> None:
        request, messages = caller.history.read(body, _SHAPE)
        if request.n not in (None, 1):
            raise Refusal("n must be 1: each call is one turn of the rollout, so make a call for each sample")
        functions = [tool.function for tool in request.tools or ()]
        choice = request.tool_choice
        self.chat = conversation.chat(
            messages,
            [conversation.tool(function.name, function.description, function.parameters) for function in functions],
            Choices(
                request.stop,
                conversation.named(choice.function.name) if isinstance(choice, _Tool) else choice,
                request.parallel_tool_calls,
                _format(request.response_format),
            ),
        )
        self.streamed = bool(request.stream)
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": caller.model}

    def reply(self, generation: Generation) -> Json:
        choice = {"index": 0, "message": generation.message, "finish_reason": generation.finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(generation.usage)}

    def opening(self, prompt_tokens: int) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def keep_alive(self) -> bytes:
        return self._delta({})

    def closing(self, generation: Generation) -> bytes:
        message = generation.message
        deltas = [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
        deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", ()))]
        chunks = [*map(self._delta, deltas), self._delta({}, generation.finish_reason)]
        if self._streams_usage:
            chunks.append(self._chunk({"choices": [], "usage": _usage(generation.usage)}))
        return b"".join(chunks) + b"data: [DONE]\n\n"

    def broken(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal))

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def _chunk(self, fields: Json) -> bytes:
        return event(self._head | {"object": "chat.completion.chunk"} | fields)


def _message(message: _Message) -> Message:
    content = message.content or ""
    if message.role == "assistant":
        words = content if isinstance(content, str) else "".join(p.text for p in content if isinstance(p, _Text))
        calls = [_call(call) for call in message.tool_calls or ()]
        result = conversation.assistant(words, message.reasoning_content or message.reasoning, calls)
    else:
        parts = content if isinstance(content, str) else conversation.content([_part(part) for part in content])
        result = {"role": message.role, "content": parts}
    if message.role == "tool":
        if message.tool_call_id is None:
            raise Refusal("a tool message needs a tool_call_id")
        result["tool_call_id"] = message.tool_call_id
    if message.name:
        result["name"] = message.name
    return result


def _part(part: _Text | _Image) -> Part:
    if isinstance(part, _Text):
        return conversation.text(part.text)
    url = part.image_url
    return conversation.image(url) if isinstance(url, str) else conversation.image(url.url, url.detail)


def _call(call: _Call) -> Json:
    arguments = call.function.arguments
    text = conversation.as_json(arguments) if isinstance(arguments, dict) else arguments or ""
    return conversation.tool_call(call.id, call.function.name, text)


def _format(wanted: _Format | None) -> Json | None:
    if wanted is None or wanted.type != "json_schema":
        return {"type": wanted.type} if wanted else None
    if wanted.json_schema is None:
        raise Refusal("a response_format of type json_schema needs a json_schema")
    return conversation.json_schema(wanted.json_schema.name, wanted.json_schema.schema)


def _usage(usage: Usage) -> Json:
    return msgspec.structs.asdict(usage) | {"total_tokens": usage.prompt_tokens + usage.completion_tokens}


_SHAPE = Shape(msgspec.json.Decoder(_Request), "messages", msgspec.json.Decoder(_Message), _message)
