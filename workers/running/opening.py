"""Builds the messages that a rollout's conversation opens with."""

from functools import cache
from typing import Any

import structlog

from envserver.protocol.output import Message
from envserver.workers.authoring.content import concatenate
from envserver.workers.authoring.taskset import Task

log = structlog.get_logger()


def prompt_messages(task: Task) -> list[Message]:
    return [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else list(task.prompt or ())


def opening_messages(task: Task, user_opening: Message | None) -> list[Message]:
    """Return the system prompt, the prompt, and what the simulated user said first, if it began."""
    messages = prompt_messages(task)
    if user_opening:
        messages.append(user_opening)
    if task.system_prompt:
        messages.insert(0, {"role": "system", "content": task.system_prompt})
    return messages


def without_system_prompt(messages: list[Message], taskset: str) -> list[Message]:
    """Fold the leading system messages into the first user message, for a harness that has no system prompt."""
    if not messages or messages[0].get("role") != "system":
        return messages
    warn_of_folding(taskset)
    system: Any = messages[0]["content"]
    messages = messages[1:]
    while messages and messages[0].get("role") == "system":
        system, messages = concatenate(system, messages[0]["content"]), messages[1:]
    if not messages or messages[0].get("role") != "user":
        return [{"role": "user", "content": system}, *messages]
    return [messages[0] | {"content": concatenate(system, messages[0]["content"])}, *messages[1:]]


@cache
def warn_of_folding(taskset: str) -> None:
    log.warning("this harness has no system message, so the system prompt is folded into the prompt", taskset=taskset)
