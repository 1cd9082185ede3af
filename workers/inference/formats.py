"""Chooses what renders and parses a model's format: a renderer of the `renderers` package, or its own template."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from envserver.workers.config import Choice
from envserver.workers.errors import ConfigError
from envserver.workers.inference import renderer_package
from envserver.workers.inference.tokenizer import Tokenizer
from envserver.workers.options import describe
from envserver.workers.plugins import missing_extra

_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OTHER_SYNTAXES = {"<function=": "qwen3.5", "<arg_key>": "glm"}
"""What a template may have inside <tool_call> in place of JSON, and the parser of `renderers` that reads it."""


class Format:
    """A model's format. `name` is "default" where its own chat template renders it."""

    def __init__(self, tokenizer: Tokenizer, choice: Choice) -> None:
        self._tokenizer = tokenizer
        self._config = _configure(tokenizer, choice)
        self.name: str = self._config.name if self._config else "default"

    def renderer(self, variables: dict[str, Any]) -> tuple[Any, dict[str, Any] | None]:
        """Return a renderer, and the variables for the model's template if that is to render in its place."""
        if self._config is None:
            return _TagParser(self._tokenizer), variables
        config = renderer_package.module("base").merge_chat_template_kwargs(self._config, variables)
        renderer = renderer_package.create(self._tokenizer, config)
        return renderer, config.model_extra or {} if self.name == "default" else None


def _configure(tokenizer: Tokenizer, choice: Choice) -> Any:
    """Return the configuration for `renderers`, or None to do without that package."""
    name, options = "" if choice.name == "auto" else choice.name, choice.options
    is_asked_for = bool(name or options)
    if not is_asked_for and Path(tokenizer.name_or_path).is_dir() and not _other_syntax(tokenizer):
        return None  # it knows models only by their hub ids
    try:
        base, configs = map(renderer_package.module, ("base", "configs"))
    except ModuleNotFoundError:
        if is_asked_for:
            raise missing_extra("--inference.renderer", "renderers") from None
        return None
    name = name or base.MODEL_RENDERER_MAP.get(tokenizer.name_or_path, "default")
    if name == "default" and not is_asked_for and not _other_syntax(tokenizer):
        return None
    if name == "default" and _has_tool_tags(tokenizer):
        options = {"tool_parser": _other_syntax(tokenizer) or "qwen3"} | options
    try:
        return type(configs.config_from_name(name)).model_validate(options)
    except ValidationError as error:
        raise ConfigError(describe(error, "inference.renderer")) from None
    except ValueError as error:
        raise ConfigError(f"inference.renderer: {error}") from None


def _has_tool_tags(tokenizer: Tokenizer) -> bool:
    return "<tool_call>" in tokenizer.chat_template and bool(tokenizer.convert_tokens_to_ids("<tool_call>"))


def _other_syntax(tokenizer: Tokenizer) -> str | None:
    return next((parser for mark, parser in _OTHER_SYNTAXES.items() if mark in tokenizer.chat_template), None)


class _Call(NamedTuple):
    name: str
    arguments: Any
    raw: str
    status: str = "ok"
    id: None = None


class _Parsed(NamedTuple):
    content: str
    reasoning_content: str
    tool_calls: list[_Call]


class _TagParser:
    """Reads reasoning in <think> tags and JSON in <tool_call> tags. Its names are those of a renderer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.supports_tools = _has_tool_tags(tokenizer) and not _other_syntax(tokenizer)

    def get_stop_token_ids(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    def parse_response(self, sampled: list[int], tools: Any, prompt_ids: list[int]) -> _Parsed:
        text, reasoning = self._tokenizer.decode(sampled), ""
        if text.lstrip().startswith("<think>"):
            reasoning, _, text = text.partition("<think>")[2].partition("</think>")
        elif self._tokenizer.decode(prompt_ids[-8:]).rstrip().endswith("<think>"):
            reasoning, _, text = text.partition("</think>")
        if tools and self.supports_tools and (blocks := _TOOL_CALL.findall(text)):
            calls = [call for call in map(_read_call, blocks) if call]
            if len(calls) == len(blocks):  # otherwise all stay in the text, as they do in vLLM
                return _Parsed(text.partition("<tool_call>")[0], reasoning, calls)
        return _Parsed(text, reasoning, [])


def _read_call(block: str) -> _Call | None:
    try:
        call = json.loads(block)
    except json.JSONDecodeError:
        return None
    return _Call(call["name"], call.get("arguments"), block) if isinstance(call, dict) and call.get("name") else None
