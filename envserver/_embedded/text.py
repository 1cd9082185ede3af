"""Between text and token ids: the tokenizer and the chat template."""

import contextlib
from typing import Any

import msgspec

from envserver._embedded.checkpoint import REMEDY, Checkpoint
from envserver.workers.inference import arguments
from envserver.workers.inference.tokenizer import Tokenizer


class Part(msgspec.Struct):
    type: str
    text: str = ""


class Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.content, list):
            for kind in {part.type for part in self.content} - {"text", "input_text", "output_text"}:
                raise ValueError(f"The embedded model reads text only, not {kind!r} content")
            self.content = "\n".join(part.text for part in self.content)
        self.content = self.content or ""
        for call in self.tool_calls or ():  # as in vLLM, a template is given the arguments as an object
            match call:
                case {"function": {"arguments": str(written)} as function}:
                    with contextlib.suppress(ValueError):
                        function["arguments"] = arguments.parse(written)


class TextCodec:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = Tokenizer(checkpoint.name, REMEDY)
        self.encode, self.decode = self._tokenizer.encode, self._tokenizer.decode
        ends = checkpoint.config.eos_token_id
        self.end_tokens = {ends} if isinstance(ends, int) else set(ends)
        if self._tokenizer.eos_token_id is not None:
            self.end_tokens.add(self._tokenizer.eos_token_id)
        source = self._tokenizer.chat_template
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None, open_reply: bool) -> list[int]:
        turns = msgspec.to_builtins(messages)
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        return self.encode(self._tokenizer.chat_text(turns, {"tools": tools, "add_generation_prompt": open_reply}))
