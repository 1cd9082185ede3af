"""Reads a request to OpenAI's Responses as chat."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from envserver.protocol.output import Message
from envserver.workers.proxy import conversation
from envserver.workers.proxy.conversation import Choices, Part, Refusal, Tool
from envserver.workers.proxy.dialect import Json
from envserver.workers.proxy.history import History, Shape

# Chat has only functions, so a custom tool, which takes free text, becomes one with these parameters.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"]
    text: str = ""
    image_url: str | None = None
    detail: str | None = None


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: _Grammar | None = None
    tools: list[_Tool] = []


class _Item(Struct):
    """Every kind in one, because a message may leave out its type."""

    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[_Part] = ""


class _ToolChoice(Struct):
    type: Literal["function", "custom"]
    name: str


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    schema: dict[str, Any] = {}


class _TextOptions(Struct):
    format: _Format | None = None


class Request(Struct):
    input: str | list[Raw] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    store: bool | None = None
    stream: bool | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None


class Offered(NamedTuple):
    """A tool as the agent named it, and as the model sees it."""

    name: str
    namespace: str | None
    custom: bool
    for_chat: Tool


_SHAPE: Shape[Request, _Item] = Shape(
    msgspec.json.Decoder(Request), "input", msgspec.json.Decoder(_Item), lambda item: item
)


def read(body: bytes, history: History) -> tuple[Request, list[Message]]:
    request, items = history.read(body, _SHAPE)
    for name in ("background", "conversation", "prompt"):
        if getattr(request, name):
            raise Refusal(f"`{name}` is not supported: send the whole input, or a previous_response_id")
    return request, [{"role": "user", "content": request.input}] if isinstance(request.input, str) else _messages(items)


def _messages(items: list[_Item]) -> list[Message]:
    result: list[Message] = []
    for item in items:
        if item.type.endswith("_output"):
            result.append({"role": "tool", "content": _content(item.output), "tool_call_id": _call_id(item)})
        elif item.type != "message" or item.role == "assistant":
            _add_to_reply(item, result)
        elif item.role is None:
            raise Refusal("an input message needs a role")
        else:
            result.append({"role": "user" if item.role == "user" else "developer", "content": _content(item.content)})
    return result


def tools(request: Request) -> dict[str, Offered]:
    """By the name that the model sees."""
    return {tool.for_chat["function"]["name"]: tool for tool in _offered(request.tools or [], None)}


def choices(request: Request) -> Choices:
    choice, wanted = request.tool_choice, request.text.format if request.text else None
    response_format = None
    if wanted:
        with_schema = wanted.type == "json_schema"
        response_format = conversation.json_schema(wanted.name, wanted.schema) if with_schema else {"type": wanted.type}
    return Choices(
        tool_choice=conversation.named(choice.name) if isinstance(choice, _ToolChoice) else choice,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=response_format,
    )


def _add_to_reply(item: _Item, result: list[Message]) -> None:
    """One reply is a run of items: its reasoning, its text, then its calls."""
    last = result[-1] if result and result[-1]["role"] == "assistant" else None
    if last is None or item.type == "reasoning" or (item.type == "message" and last["content"]):
        result.append(last := conversation.assistant("", None, []))
    if item.type == "message":
        last["content"] = _joined(item.content)
    elif item.type != "reasoning":
        last.setdefault("tool_calls", []).append(_call(item))
    elif reasoning := _joined(item.content or item.summary):
        last["reasoning_content"] = reasoning


def _call(item: _Item) -> Json:
    if item.name is None:
        raise Refusal(f"a {item.type} needs a name")
    arguments = item.arguments if item.type == "function_call" else conversation.as_json({"input": item.input})
    return conversation.tool_call(_call_id(item), _full_name(item.namespace, item.name), arguments)


def _call_id(item: _Item) -> str:
    if item.call_id is None:
        raise Refusal(f"a {item.type} needs a call_id")
    return item.call_id


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _joined(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def _content(content: str | list[_Part] | None) -> str | list[Part]:
    return content if isinstance(content, str) else conversation.content([_part(part) for part in content or ()])


def _part(part: _Part) -> Part:
    if part.type == "input_image":
        return conversation.image(part.image_url or "", part.detail)
    return conversation.text(part.text)


def _offered(tools: list[_Tool], namespace: str | None) -> Iterator[Offered]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _offered(tool.tools, tool.name)
        elif tool.type not in ("function", "custom"):
            conversation.leave_out_tool(tool.type)
        elif not tool.name:
            raise Refusal("a tool needs a name")
        else:
            custom = tool.type == "custom"
            parameters = _FREE_TEXT if custom else tool.parameters
            for_chat = conversation.tool(_full_name(namespace, tool.name), _description(tool), parameters)
            yield Offered(tool.name, namespace, custom, for_chat)


def _description(tool: _Tool) -> str | None:
    if not tool.format or not tool.format.definition:
        return tool.description
    return f"{tool.description or ''}\n\n`input` follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
