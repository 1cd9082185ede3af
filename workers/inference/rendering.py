"""Between messages and token ids, in a model's format."""

import json
import os
from typing import Any

from envserver.protocol.output import Message
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import Earlier, Tools
from envserver.workers.inference.formats import Format
from envserver.workers.inference.ids import pack_ids, unpack_ids
from envserver.workers.inference.renderer_package import pack_rendered
from envserver.workers.inference.template import Template
from envserver.workers.inference.tokenizer import Tokenizer
from envserver.workers.serializable import to_serializable

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_CALLABLE = ("ok", "unknown_tool", "invalid_json")
"""Attempts at a tool call that an agent can answer, if only with an error."""


class Rendering:
    """One renderer, with one set of template variables. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, model_format: Format, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._renderer, for_template = model_format.renderer(variables)
        self._template = None if for_template is None else Template(tokenizer, for_template)
        self.stop_ids: list[int] = self._renderer.get_stop_token_ids()
        self._stops = [pack_ids([stop]) for stop in self.stop_ids]

    def render(self, messages: list[Message], tools: Tools) -> bytes:
        plain = [_plain(message) for message in messages]
        if self._template is None:
            return pack_rendered(self._renderer.render_ids(plain, tools=tools, add_generation_prompt=True))
        if tools and not self._renderer.supports_tools and "tools" in self._tokenizer.chat_template:
            raise InferenceError(
                "no parser is known for this model's tool calls: set --inference.renderer.tool-parser, "
                "name a renderer with --inference.renderer, or use --inference.client chat",
                retryable=False,
            )
        return pack_ids(self._template.render(plain, tools))

    def extend(self, earlier: Earlier, messages: list[Message], tools: Tools) -> bytes | None:
        """`earlier.ids`, then the messages after its reply. None if the format would not simply append them."""
        if not earlier.later:
            return None
        reply = len(messages) - earlier.later - 1
        prompt = self._current_turn(earlier.ids, earlier.start)
        sampled = unpack_ids(earlier.ids[earlier.start * 4 :])
        if self._template:
            added = self._added_by_template(self._template, messages, tools, earlier.later, prompt, sampled)
        else:
            new = [_named(_plain(message), messages[reply]) for message in messages[reply + 1 :]]
            bridged, known = self._renderer.bridge_to_next_turn(prompt, sampled, new, tools=tools), prompt + sampled
            goes_on = bridged and bridged.token_ids[: len(known)] == known
            added = pack_rendered(bridged.token_ids[len(known) :]) if goes_on else b""
        return earlier.ids + added if added else None

    def read_to_extend(self, messages: list[Message], later: int) -> list[Message]:
        """Return the messages that `extend` will have to render."""
        first_new = len(messages) - later
        return self._template.excerpt(messages, first_new - 1) if self._template else messages[first_new:]

    def _added_by_template(
        self,
        template: Template,
        messages: list[Message],
        tools: Tools,
        later: int,
        prompt: list[int],
        sampled: list[int],
    ) -> bytes:
        as_sampled = self._as_sampled(sampled, prompt, tools)  # the echo may have lost some of it

        def bridge(read: list[Message], prompt_end: list[int] | None) -> list[int] | None:
            plain, reply = [_plain(message) for message in read], len(read) - later - 1
            plain[reply] |= as_sampled
            return template.bridge(plain, tools, reply, sampled, prompt_end)

        excerpt = template.excerpt(messages, len(messages) - later - 1)
        return pack_ids((excerpt is not messages and bridge(excerpt, prompt)) or bridge(messages, None) or [])

    def parse(self, sampled_ids: bytes, prompt_ids: bytes, tools: Tools, *, keep_special: bool = False) -> Message:
        """Make the message that an engine's chat route would: its text has no special tokens, and is never cut."""
        sampled = unpack_ids(sampled_ids)
        special = self._tokenizer.special_texts.keys() & sampled[:-1]
        if not special.isdisjoint(self.stop_ids):  # with ignore_eos; a parser would stop at the first
            sampled = [token for token in sampled[:-1] if token not in self.stop_ids] + sampled[-1:]
        message = self._parse(sampled, self._current_turn(prompt_ids, len(prompt_ids) // 4), tools)
        for token in () if keep_special else special:
            for field in message.keys() & ("content", "reasoning_content"):
                message[field] = message[field].replace(self._tokenizer.special_texts[token], "")
        return message

    def text(self, sampled_ids: bytes, *, keep_special: bool = False) -> str:
        """Return a reply as an engine with no parsers would."""
        return self._tokenizer.decode(self._without_end(unpack_ids(sampled_ids)), skip_special_tokens=not keep_special)

    def read_back(self, messages: list[Message], tools: Tools, reply: int) -> Message:
        """Render a conversation, and parse the ids of `messages[reply]` as if they had been sampled."""
        prompt, whole = unpack_ids(self.render(messages[:reply], tools)), unpack_ids(self.render(messages, tools))
        start = next(
            (at for at, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt)
        )
        end = next((at + 1 for at in range(start, len(whole)) if whole[at] in self.stop_ids), len(whole))
        return self.parse(pack_ids(whole[start:end]), pack_ids(whole[:start]), tools)

    def _parse(self, sampled: list[int], prompt: list[int], tools: Tools) -> Message:
        try:
            return self._message(sampled, prompt, tools)
        except (ValueError, RecursionError):  # an endless number or nesting, which must not spare the policy its score
            return {"role": "assistant", "content": self._tokenizer.decode(self._without_end(sampled))}

    def _message(self, sampled: list[int], prompt: list[int], tools: Tools) -> Message:
        sampled = self._without_end(sampled) if self._template else sampled
        parsed = self._renderer.parse_response(sampled, tools=tools, prompt_ids=prompt)
        calls = [call for call in parsed.tool_calls if call.name and call.status in _CALLABLE]
        garbled = [call.raw for call in parsed.tool_calls if call not in calls]
        message: Message = {"role": "assistant", "content": "\n".join(filter(None, [parsed.content, *garbled]))}
        if parsed.reasoning_content:
            message["reasoning_content"] = parsed.reasoning_content
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
        return message

    def _as_sampled(self, sampled: list[int], prompt: list[int], tools: Tools) -> Message:
        """A reply's text and reasoning, where the template looks for them."""
        parsed = self._parse(sampled, prompt, tools)
        if "reasoning" in self._tokenizer.chat_template:
            return _plain(parsed | {"tool_calls": None})
        text = self._tokenizer.decode(self._without_end(sampled))
        thinking, end, _ = text.partition("</think>")
        return {"content": (thinking + end if end else "") + parsed["content"] if "tool_calls" in parsed else text}

    def _without_end(self, sampled: list[int]) -> list[int]:
        """The engine knows end tokens that the tokenizer's settings do not name."""
        return sampled[:-1] if self._tokenizer.is_special(sampled[-1]) else sampled

    def _current_turn(self, ids: bytes, length: int) -> list[int]:
        """The first `length` ids from their last end token on, which is as far back as a renderer looks."""
        start = 0
        for stop in self._stops:
            found = ids.rfind(stop, start, length * 4)
            while found > 0 and found % 4:  # the bytes of two neighbouring ids
                found = ids.rfind(stop, start, found + 3)
            start = max(start, found)
        return unpack_ids(ids[start : length * 4])


def _tool_call(call: Any) -> dict[str, Any]:
    arguments = call.arguments
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False) if call.status != "invalid_json" else call.raw
    function = {
        "name": to_serializable(str(call.name)),
        "arguments": to_serializable(arguments),
    }
    return {"id": call.id or f"call_{os.urandom(12).hex()}", "function": function, "type": "function"}


def _plain(message: Message) -> Message:
    """As an engine hands it to a template. Renderers pass over a role or a part that they do not know."""
    role, content = message.get("role"), message.get("content") or ""
    if role not in _ROLES:
        raise InferenceError(f"a message has the unknown role {role!r}", retryable=False)
    if not isinstance(content, str):
        for kind in {part.get("type") for part in content} - {"text"}:
            raise InferenceError(
                f"the tokens client renders text only, not {kind!r} content: use --inference.client chat",
                retryable=False,
            )
        content = "\n".join(part["text"] for part in content)
    plain = {name: value for name, value in message.items() if value} | {"role": _ROLES[role], "content": content}
    if reasoning := plain.get("reasoning_content") or plain.get("reasoning"):
        plain["reasoning_content"] = plain["reasoning"] = reasoning
    return plain


def _named(message: Message, reply: Message) -> Message:
    """Some formats print a tool's name with its result, and a bridge does not see the call."""
    for call in reply.get("tool_calls") or ():
        if "tool_call_id" in message and call.get("id") == message["tool_call_id"]:
            return {"name": call["function"]["name"]} | message
    return message
