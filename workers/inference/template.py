"""Rendering for a model that `renderers` does not know, through the model's own chat template."""

import contextlib
import json
import re
from functools import lru_cache
from typing import Any

from envserver.protocol.output import Message
from envserver.workers.inference.calls import Tools
from envserver.workers.inference.tokenizer import Tokenizer

_SAMPLE_TURNS = 16
_SAMPLE_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {}}}]


class Template:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables | {"add_generation_prompt": True}
        self._ignores_the_middle = lru_cache(maxsize=64)(self._try_without_the_middle)

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self._tokenizer.encode(self._text(messages, tools))

    def excerpt(self, messages: list[Message], reply: int) -> list[Message]:
        """Leave out the turns between the opening and the one before `messages[reply]`, if they make no difference."""
        short = _without_the_middle(messages, reply)
        if len(short) == len(messages):
            return messages
        roles = tuple(dict.fromkeys(str(message.get("role")) for message in messages[reply + 1 :]))
        return short if self._ignores_the_middle(bool(messages[reply].get("tool_calls")), roles) else messages

    def bridge(
        self, messages: list[Message], tools: Tools, reply: int, sampled: list[int], prompt_end: list[int] | None = None
    ) -> list[int] | None:
        """Return the ids that follow `sampled`, which is `messages[reply]`. Only the text after it is tokenized.

        A template may do anything, so the conversation's text has to be the earlier prompt, then the sampled text, then
        the rest. If it is not, the answer is None. An excerpt's earlier prompt must also end as the real one did.
        """
        end = self._tokenizer.decode(prompt_end) if prompt_end else ""
        if not (rest := self._rest(messages, tools, reply, self._tokenizer.decode(sampled), end)):
            return None
        # Some tokenizers treat the start of a text specially, and this text follows an end token.
        ids = self._tokenizer.encode(self._tokenizer.eos_token + rest)
        return ids[1:] if ids[:1] == [self._tokenizer.eos_token_id] else None

    def _rest(self, messages: list[Message], tools: Tools, reply: int, sampled: str, end: str = "") -> str | None:
        before, whole = self._text(messages[:reply], tools), self._text(messages, tools)
        return _after(sampled, whole[len(before) :]) if before.endswith(end) and whole.startswith(before) else None

    def _try_without_the_middle(self, calls_tool: bool, roles: tuple[str, ...]) -> bool:
        """Find out on long sample conversations whether earlier turns affect, or are changed by, one of this kind.

        Some templates number the turns, and some drop earlier reasoning when a user speaks or a final answer comes.
        """
        last = [_sample_reply(_SAMPLE_TURNS + 1, calls_tool), *(_sample_answer(_SAMPLE_TURNS + 1, r) for r in roles)]
        pairs = []
        for uses_tools in (False, True):
            messages: list[Message] = [{"role": "user", "content": "Begin."}]
            for turn in range(_SAMPLE_TURNS + 1):
                reply = _sample_reply(turn, uses_tools)
                if turn < _SAMPLE_TURNS:
                    reply |= {"content": "<think>Hm.</think>So.", "reasoning_content": "Hm.", "reasoning": "Hm."}
                messages += [reply, _sample_answer(turn, "tool" if uses_tools else "user")]
            short = _without_the_middle(messages + last, len(messages))
            pairs.append([self._sample_rest(each, len(last), uses_tools) for each in (messages + last, short)])
        # One that changes the turn which an excerpt keeps would change those which it leaves out.
        return all(whole == short is not None for whole, short in pairs) and any(whole for whole, _ in pairs)

    def _sample_rest(self, messages: list[Message], last: int, uses_tools: bool) -> str | None:
        """Return what the last messages append: None if they change earlier text, and nothing if they are refused."""
        try:
            return self._rest(messages, _SAMPLE_TOOLS if uses_tools else None, len(messages) - last, "")
        except Exception:  # a template may raise anything, as it does if it has no tools
            return ""

    def _text(self, messages: list[Message], tools: Tools) -> str:
        readable = [_with_parsed_arguments(message) if message.get("tool_calls") else message for message in messages]
        return self._tokenizer.chat_text(readable, self._variables | {"tools": tools})


def _without_the_middle(messages: list[Message], reply: int) -> list[Message]:
    first = next((at for at in range(reply) if messages[at].get("role") == "assistant"), reply)
    previous = next((at for at in range(reply - 1, first, -1) if messages[at].get("role") == "assistant"), first)
    return messages[:first] + messages[previous:]


def _sample_reply(turn: int, calls_tool: bool) -> Message:
    call = {"id": f"call{turn:05}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return {"role": "assistant", "content": "So."} | ({"tool_calls": [call]} if calls_tool else {})


def _sample_answer(turn: int, role: str) -> Message:
    names = {"tool_call_id": f"call{turn:05}", "name": "look"} if role == "tool" else {}
    return {"role": role, "content": f"Answer {turn}.", **names}


def _after(sampled: str, text: str) -> str | None:
    """What follows `sampled` at the start of `text`. Templates trim replies and respace JSON, so spaces may differ."""
    if text.startswith(sampled):
        return text[len(sampled) :]
    solid = "".join(sampled.split())
    match = re.match(rf"(?:\s*+\S){{{len(solid)}}}+", text)
    return text[match.end() :] if match and "".join(match[0].split()) == solid else None


def _with_parsed_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        with contextlib.suppress(ValueError, TypeError):
            function["arguments"] = json.loads(function.get("arguments") or "{}")
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}
