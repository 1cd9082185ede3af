"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from envserver.protocol.output import Message
from envserver.workers.inference.calls import Generation
from envserver.workers.proxy import conversation
from envserver.workers.proxy.conversation import Choices, Part, Refusal, Tool
from envserver.workers.proxy.dialect import Caller, Exchange, Json, event, new_id
from envserver.workers.proxy.history import Shape
from envserver.workers.proxy.memory import as_object

_SIGNATURE = "unsigned"  # agents drop a thinking block that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class _Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    media_type: str
    data: str


class _Url(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64 | _Url


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None


_Block = _Text | _Image | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None


class _Request(Struct):
    messages: list[Raw]
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    output_config: _OutputConfig | None = None
    stream: bool | None = None


class AnthropicMessages(Exchange):
    def __init__(self, body: bytes, caller: Caller) -> None:
        request, items = caller.history.read(body, _SHAPE)
        messages = [{"role": "system", "content": _content(request.system)}] if request.system else []
        for item in items:
            messages += item
        conversation.name_results(messages)
        self.chat = conversation.chat(messages, list(_tools(request.tools or [])), _choices(request))
        self.streamed = bool(request.stream)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": caller.model}

    def reply(self, generation: Generation) -> Json:
        return self._head | {"content": _blocks(generation.message), "usage": _usage(generation)} | _ending(generation)

    def opening(self, prompt_tokens: int) -> bytes:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return event({"type": "message_start", "message": self._head | message})

    def keep_alive(self) -> bytes:
        return event({"type": "ping"})

    def closing(self, generation: Generation) -> bytes:
        events: list[Json] = []
        for index, block in enumerate(_blocks(generation.message)):
            emptied, deltas = _in_pieces(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | emptied})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": _ending(generation), "usage": _usage(generation)})
        return b"".join(map(event, [*events, {"type": "message_stop"}]))

    def broken(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        error = {"type": _ERRORS.get(refusal.status, "invalid_request_error"), "message": str(refusal)}
        return {"type": "error", "error": error}


def _messages(message: _Message) -> list[Message]:
    blocks: list[_Block] = [_Text(message.content)] if isinstance(message.content, str) else message.content
    if message.role == "assistant":
        return [_assistant(blocks)]
    results: list[Message] = [
        {"role": "tool", "content": _content(block.content or ""), "tool_call_id": block.tool_use_id}
        for block in blocks
        if isinstance(block, _ToolResult)
    ]
    parts = [_part(block) for block in blocks if not isinstance(block, _ToolResult)]
    if results and not parts:
        return results
    return [
        *results,
        {"role": "user" if message.role == "user" else "developer", "content": conversation.content(parts)},
    ]


def _assistant(blocks: list[_Block]) -> Message:
    words, reasoning, calls = "", "", []
    for block in blocks:
        if isinstance(block, _Text):
            words += block.text
        elif isinstance(block, _Thinking):
            reasoning += block.thinking
        elif isinstance(block, _ToolUse):
            calls.append(conversation.tool_call(block.id, block.name, conversation.as_json(block.input)))
        elif not isinstance(block, _RedactedThinking):
            raise Refusal(f"an assistant's message cannot hold a block of type {block.__struct_config__.tag}")
    return conversation.assistant(words, reasoning, calls)


def _content(content: str | list[_Text] | list[_Text | _Image]) -> str | list[Part]:
    return content if isinstance(content, str) else conversation.content([_part(block) for block in content])


def _part(block: _Block) -> Part:
    if isinstance(block, _Text):
        return conversation.text(block.text)
    if not isinstance(block, _Image):
        raise Refusal(f"only an assistant's message can hold a block of type {block.__struct_config__.tag}")
    source = block.source
    return conversation.image(
        source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
    )


def _tools(tools: list[_Tool]) -> Iterator[Tool]:
    for tool in tools:
        if tool.type not in (None, "custom"):
            conversation.leave_out_tool(tool.type)
        elif not tool.name:
            raise Refusal("a tool needs a name")
        else:
            yield conversation.tool(tool.name, tool.description, tool.input_schema)


def _choices(request: _Request) -> Choices:
    choices = Choices(stop=request.stop_sequences)
    if choice := request.tool_choice:
        modes: dict[str, str | Json] = {"any": "required", "tool": conversation.named(choice.name)}
        choices.tool_choice = modes.get(choice.type, choice.type)
        choices.parallel_tool_calls = False if choice.disable_parallel_tool_use else None
    if request.output_config and request.output_config.format:
        choices.response_format = conversation.json_schema("output", request.output_config.format.schema)
    return choices


def _blocks(message: Message) -> list[Json]:
    blocks: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
    if message["content"]:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": as_object(arguments)})
    return blocks


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """A block's fields as they stand when it starts, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": conversation.as_json(block["input"])}]
    thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
    return {"thinking": "", "signature": ""}, [thinking, {"type": "signature_delta", "signature": _SIGNATURE}]


def _ending(generation: Generation) -> Json:
    reason = generation.finish_reason
    if reason == "stop" and "tool_calls" in generation.message:  # vLLM's reason when the tool was named
        reason = "tool_calls"
    return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}


def _usage(generation: Generation) -> Json:
    return {"input_tokens": generation.usage.prompt_tokens, "output_tokens": generation.usage.completion_tokens}


_SHAPE = Shape(msgspec.json.Decoder(_Request), "messages", msgspec.json.Decoder(_Message), _messages)
