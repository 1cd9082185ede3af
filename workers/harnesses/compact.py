"""The default harness with a bounded context. Each summary begins a new branch."""

from pydantic import PositiveInt

from envserver.protocol.output import Message
from envserver.workers.authoring.content import concatenate
from envserver.workers.harnesses.base import HarnessConfig
from envserver.workers.harnesses.default import DefaultHarness
from envserver.workers.harnesses.episode import Episode
from envserver.workers.inference.calls import Generation

_ASK = (
    "Pause here. Your history is about to be erased. Write notes that let you carry on: what has been asked, "
    "what you have found or done, and what is left. Call no tool."
)
_RESUME = "Your history was erased. These are your notes on it:\n\n{notes}"


class CompactConfig(HarnessConfig):
    after_tokens: PositiveInt = 4096
    """The history is summarised once a model call's prompt and reply pass this many tokens."""


class CompactHarness(DefaultHarness[CompactConfig]):
    """Has the model summarise its history when it grows long, and carries on from the summary."""

    async def next_prompt(self, episode: Episode, history: list[Message], reply: Generation) -> list[Message]:
        if reply.usage.prompt_tokens + reply.usage.completion_tokens <= self.config.after_tokens:
            return history
        # A user's latest message has yet to be answered, so it is kept word for word.
        asked = history[-1] if history[-2]["role"] == "assistant" and history[-1]["role"] == "user" else None
        notes = await _summarise(episode, history[:-1] if asked else history)
        return _joined([*episode.messages, {"role": "user", "content": notes}, *([asked] if asked else [])])


async def _summarise(episode: Episode, history: list[Message]) -> str:
    # With the tools still listed, this call extends the branch that it closes.
    tools = episode.tools.schemas if episode.tools else None
    summary = await episode.session.complete(_joined([*history, {"role": "user", "content": _ASK}]), tools, side=True)
    return _RESUME.format(notes=summary.message["content"])


def _joined(messages: list[Message]) -> list[Message]:
    """Makes one message of the user messages at the end, since many templates insist that roles alternate."""
    *earlier, last = messages
    while earlier and earlier[-1]["role"] == "user":
        last = {"role": "user", "content": concatenate(earlier.pop()["content"], last["content"])}
    return [*earlier, last]
