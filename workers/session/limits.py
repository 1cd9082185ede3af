"""What an agent's limits still allow, given what it has used and the calls that are open."""

import math

from envserver.workers.config import Limits
from envserver.workers.inference.calls import ModelRequest
from envserver.workers.session.trace import Trace


def could_overshoot(limits: Limits, used: Trace, calls: list[ModelRequest]) -> bool:
    """Whether `calls` would pass a limit if each forked, and sampled all that it may. An id is 4 bytes."""
    reads = used.input_tokens + sum(len(call.prompt_ids) // 4 if call.prompt_ids else math.inf for call in calls)
    samples = used.output_tokens + sum(call.sampling.max_tokens or math.inf for call in calls)
    return (
        len(used.turns) + len(calls) > (limits.max_turns or math.inf)
        or reads > (limits.max_input_tokens or math.inf)
        or samples > (limits.max_output_tokens or math.inf)
        or reads + samples > (limits.max_total_tokens or math.inf)
    )


def room(limits: Limits, used: Trace, new_input: int) -> dict[str, int]:
    """Return the tokens that each limit lets the next call sample. With none left, the call is refused."""
    reads, left = used.input_tokens + new_input, {}
    if limits.max_turns and len(used.turns) >= limits.max_turns:
        left["max_turns"] = 0
    if limits.max_input_tokens and reads > limits.max_input_tokens:
        left["max_input_tokens"] = 0
    if limits.max_output_tokens:
        left["max_output_tokens"] = limits.max_output_tokens - used.output_tokens
    if limits.max_total_tokens:
        left["max_total_tokens"] = limits.max_total_tokens - used.output_tokens - reads
    return left
