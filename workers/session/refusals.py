"""Finds out whether an engine refused a call because of what the model itself had said."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from envserver.protocol.output import Message
from envserver.workers.errors import RolloutFault
from envserver.workers.inference.calls import ContextOverflow, Generation, ModelRequest, RenderingRefused
from envserver.workers.inference.http import HttpFailure


def is_refusal(fault: Exception) -> bool:
    """Whether the engine or the renderer turned down this request, and would take another."""
    return fault.status in (400, 413, 422) if isinstance(fault, HttpFailure) else isinstance(fault, RenderingRefused)


def could_be_about_text(fault: Exception) -> bool:
    """Whether a request's text could have caused this fault. An engine that crashes over some text answers 500."""
    return is_refusal(fault) or (isinstance(fault, HttpFailure) and fault.status == 500)


async def reply_is_to_blame(
    request: ModelRequest, reply_index: int, generate: Callable[[ModelRequest], Awaitable[Generation]]
) -> bool:
    """True if the call succeeds with a placeholder for the model's last reply, and is refused with the original."""
    harmless = _with_harmless_reply(request.messages, reply_index)
    sampling = replace(request.sampling, max_tokens=1)
    for messages in (harmless, request.messages):
        try:
            await generate(
                ModelRequest(request.model, messages, sampling, request.tools, request.options, request.session_id)
            )
        except (RolloutFault, ContextOverflow) as error:
            return messages is not harmless and could_be_about_text(error)
    return False


async def takes_a_greeting(like: ModelRequest, generate: Callable[[ModelRequest], Awaitable[Generation]]) -> bool:
    """True if a request with these settings succeeds when its one message is harmless."""
    try:
        await generate(replace(like, messages=[{"role": "user", "content": "Reply with OK."}]))
    except (RolloutFault, ContextOverflow):
        return False
    return True


def _with_harmless_reply(messages: list[Message], index: int) -> list[Message]:
    """Replace the reply's text with "OK.". Keep its keys, so that an engine that rejects a key still rejects it."""
    reply, later = dict(messages[index]), messages[index + 1 :]
    reply |= {name: "OK." for name in ("content", "reasoning_content") if reply.get(name)}
    if calls := reply.get("tool_calls"):
        reply["tool_calls"] = [calls[0] | {"function": calls[0]["function"] | {"arguments": "{}"}}]
        later = [message for message in later if message.get("tool_call_id") in (None, calls[0].get("id"))]
    else:
        reply["content"] = "OK."
    return [*messages[:index], reply, *later]
