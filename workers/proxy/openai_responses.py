"""OpenAI's Responses. `responses_input` reads the request, and this writes the answer."""

import itertools
import time
from collections.abc import Iterator

from envserver.protocol.output import Message, Usage
from envserver.workers.inference.calls import Generation
from envserver.workers.proxy import conversation, responses_input
from envserver.workers.proxy.conversation import Refusal
from envserver.workers.proxy.dialect import Caller, Exchange, Json, event, new_id
from envserver.workers.proxy.memory import as_object

_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class OpenAIResponses(Exchange):
    def __init__(self, body: bytes, caller: Caller) -> None:
        request, messages = responses_input.read(body, caller.history)
        earlier = caller.memory.recall(request.previous_response_id) if request.previous_response_id else []
        self._history = earlier + messages
        conversation.name_results(self._history)
        instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
        self._tools = responses_input.tools(request)
        self.chat = conversation.chat(
            instructions + self._history,
            [tool.for_chat for tool in self._tools.values()],
            responses_input.choices(request),
        )
        self.streamed = bool(request.stream)
        self._memory = None if request.store is False else caller.memory
        self._sequence = itertools.count()
        self._head: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": caller.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "previous_response_id": request.previous_response_id,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": "auto",
            "tools": [],
        }

    def reply(self, generation: Generation) -> Json:
        if self._memory:
            self._memory.store(self._head["id"], [*self._history, generation.message])
        response = self._head | {"output": list(self._items(generation.message)), "usage": _usage(generation.usage)}
        if generation.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed"}

    def opening(self, prompt_tokens: int) -> bytes:
        return self._event({"type": "response.created", "response": self._head}) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self._event({"type": "response.in_progress", "response": self._head})

    def closing(self, generation: Generation) -> bytes:
        response = self.reply(generation)
        events = [data | {"output_index": i} for i, item in enumerate(response["output"]) for data in _events(item)]
        events.append({"type": f"response.{response['status']}", "response": response})
        return b"".join(map(self._event, events))

    def broken(self, refusal: Refusal) -> bytes:
        """The SDK raises on the first event, and Codex reads only the second."""
        body = self.error(refusal)
        failed = self._head | {"status": "failed", "error": {"code": "invalid_prompt", "message": str(refusal)}}
        # The API's event has the error's fields at its top level, and the SDK looks for them under `error`.
        error = self._event(body["error"] | body | {"type": "error"})
        return error + self._event({"type": "response.failed", "response": failed})

    def _event(self, data: Json) -> bytes:
        return event(data | {"sequence_number": next(self._sequence)})

    def _items(self, message: Message) -> Iterator[Json]:
        if reasoning := message.get("reasoning_content"):
            summary, content = ([{"type": kind, "text": reasoning}] for kind in ("summary_text", "reasoning_text"))
            yield {"id": new_id("rs_"), "type": "reasoning", "summary": summary, "content": content}
        calls = message.get("tool_calls", ())
        if message["content"] or not calls:
            content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
            yield {
                "id": new_id("msg_"),
                "type": "message",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        yield from map(self._call, calls)

    def _call(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"call_id": call["id"], "name": name, "status": "completed"}
        tool = self._tools.get(name)
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if not tool or not tool.custom:
            return item | {"id": new_id("fc_"), "type": "function_call", "arguments": arguments}
        value = as_object(arguments)
        text = value["input"] if value.keys() == {"input"} and isinstance(value["input"], str) else arguments
        return item | {"id": new_id("ctc_"), "type": "custom_tool_call", "input": text}


def _events(item: Json) -> list[Json]:
    if item["type"] in _STREAMED_FIELDS:
        field, name = _STREAMED_FIELDS[item["type"]]
        emptied: Json = {field: ""}
        inner = [
            {"type": f"{name}.delta", "delta": item[field]},
            {"type": f"{name}.done", "name": item["name"], field: item[field]},
        ]
    else:
        emptied = {"content": []} if item["type"] == "message" else {"content": [], "summary": []}
        inner = [data | {"content_index": 0} for data in _text_events(item["content"][0])]
    return [
        {"type": "response.output_item.added", "item": item | emptied | {"status": "in_progress"}},
        *(data | {"item_id": item["id"]} for data in inner),
        {"type": "response.output_item.done", "item": item},
    ]


def _text_events(part: Json) -> list[Json]:
    return [
        {"type": "response.content_part.added", "part": part | {"text": ""}},
        {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": []},
        {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", "part": part},
    ]


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
