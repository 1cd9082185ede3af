"""Converts between chat messages and the Responses API, in which NeMo Gym's rows and servers speak."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from envserver.tasksets._published.steps import Message, Reply

Item = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant")


def prompt(request: Mapping[str, Any]) -> list[Message]:
    """Return a request's instructions and input as messages. Raise ValueError for what a chat cannot hold."""
    given = request.get("input") or []
    messages: list[Message] = []
    if request.get("instructions"):
        messages.append({"role": "system", "content": request["instructions"]})
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        kind, role = item.get("type") or "message", item.get("role")
        if kind == "message" and role not in _ROLES:
            raise ValueError(f"a message's role is {role!r}; choose from: {', '.join(_ROLES)}")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
        elif kind == "message" and role != "assistant":
            messages.append({"role": "system" if role == "developer" else role, "content": _content(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_reply(messages[-1], kind, item)
    return messages


def _add_to_reply(reply: Message, kind: str, item: Item) -> None:
    if kind == "message":
        reply["content"] += _content(item["content"])
    elif kind == "reasoning":
        reply["reasoning_content"] = "".join(part["text"] for part in item.get("summary") or ())
    elif kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        reply.setdefault("tool_calls", []).append({"id": item["call_id"], "type": "function", "function": function})
    else:
        raise ValueError(f"an input item of type {kind!r} cannot be put in a chat")


def _content(content: str | list[Item] | None) -> Any:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [_part(part) for part in content]
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: Item) -> Item:
    if part["type"] in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if part["type"] == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    raise ValueError(f"content of type {part['type']!r} cannot be put in a chat")


def tools(request: Mapping[str, Any]) -> list[Item] | None:
    offered = []
    for tool in request.get("tools") or ():
        if tool["type"] != "function":
            raise ValueError(f"a tool of type {tool['type']!r} cannot be offered in a chat")
        if not tool.get("name"):
            raise ValueError('a tool has no name; write it as {"type": "function", "name": ..., "parameters": ...}')
        function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
        offered.append({"type": "function", "function": function})
    return offered or None


def options(request: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a request's choices about tools. Its sampling values are left out, since those are the trainer's."""
    choice = request.get("tool_choice")
    if isinstance(choice, dict):
        choice = {"type": "function", "function": {"name": choice["name"]}}
    chosen = {"tool_choice": choice, "parallel_tool_calls": request.get("parallel_tool_calls")}
    return {name: value for name, value in chosen.items() if value is not None} if request.get("tools") else None


def items(message: Message) -> list[Item]:
    """Return one of the model's messages as output items."""
    reasoning, text = message.get("reasoning_content"), message["content"]
    if not reasoning and "</think>" in text:  # an engine with no reasoning parser leaves it in the text
        reasoning, _, text = text.rpartition("</think>")
        reasoning = reasoning.removeprefix("<think>")
    calls = [
        {"type": "function_call", "id": call["id"], "call_id": call["id"], "status": "completed", **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    output: list[Item] = []
    if reasoning:
        output.append({"type": "reasoning", "id": _id("rs"), "summary": [{"type": "summary_text", "text": reasoning}]})
    if text or not (output or calls):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": _id("msg"), "role": "assistant", "content": content})
    return output + calls


def response(request: Mapping[str, Any], output: list[Item], replies: Sequence[Reply]) -> Item:
    """Return the response that holds `output`, with the usage of `replies` and the last one's ending."""
    read, sampled = sum(reply.prompt_tokens for reply in replies), sum(reply.completion_tokens for reply in replies)
    is_cut = not replies or replies[-1].is_cut  # with none, the prompt was past a limit
    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": "policy",
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "tools": request.get("tools") or [],
        "tool_choice": request.get("tool_choice") or "auto",
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "metadata": request.get("metadata"),
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + sampled,
        },
    }


def _id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"
