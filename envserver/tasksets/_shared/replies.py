"""Separates a reply from the reasoning in it, in linear time."""

import re

from envserver import DataConfig, Rollout, TasksetConfig

_TAG_NAME = "(?i:think|thinking|thought|reasoning|seed:think)"
_FENCE_EDGE = r"""(?<!["'`])(?P=fence)(?!["'])"""
_PIECE = re.compile(
    rf"""(?=[`~"'<\[a])(?:
      (?P<code> (?<!["'`~])(?P<fence>`{{3,8}}+|~{{3,8}}+)(?!["'])[^\n`~<]{{0,80}}+\n
                (?:(?!{_FENCE_EDGE}).)*+ (?P=fence)[`~]*+(?!\w)
              | (?P<quote>[`"'])</?{_TAG_NAME}>(?P=quote) )
    | (?P<opener> (?<!\w\ )<{_TAG_NAME}> | \[THINK\] | <\|channel>thought
                | <\|channel\|>(?:analysis|commentary) | \Aanalysis(?=[A-Z]) )
    | (?P<closer> </{_TAG_NAME}> | \[/THINK\] | <channel\|> | <\|channel\|>final | assistantfinal )
    | (?P<end_of_turn> (?:<\|start\|>assistant|<\|\w{{1,30}}\|>|</s>|<end_of_turn>|<turn\|>)(?!["']) ))""",
    re.VERBOSE | re.DOTALL,
)
"""Code and a quoted tag come first, so that whatever they hold is left alone."""


class ReplyConfig(TasksetConfig):
    template_opens_reasoning: bool | None = None
    """True if the chat template ends in `<think>`. Unset, that is assumed only of a reply that was cut off."""


class AnswerConfig(ReplyConfig, DataConfig):
    system_prompt: str | None = None
    """Sent before every question."""


def conclusion(rollout: Rollout, config: ReplyConfig) -> str:
    """Return the reply without its reasoning, which the chat template may have opened."""
    return outside_reasoning(rollout.reply, _began_in_reasoning(rollout, config))


def outside_reasoning(reply: str, begins_inside: bool = False) -> str:
    """Return the text outside reasoning, less end-of-turn tokens. It is empty if the reasoning never ends."""
    kept: list[str] = []
    at = 0
    while piece := _PIECE.search(reply, at):
        kept += reply[at : piece.start()], piece["code"] or ""
        at = piece.end()
        if piece["closer"]:  # the template opened it
            kept, begins_inside = [], False
        elif piece["opener"]:
            if not (closer := _closer_of(piece["opener"]).search(reply, at)):
                return ""
            kept.append("\n")
            at, begins_inside = closer.end(), False
    return "" if begins_inside else "".join([*kept, reply[at:]])


def _closer_of(opener: str) -> re.Pattern[str]:
    if opener == "<|channel>thought":  # Gemma
        return re.compile(r"<channel\|>")
    if opener.endswith(("analysis", "commentary")):  # gpt-oss, with its special tokens or without
        return re.compile(r"<\|channel\|>final|assistantfinal")
    return re.compile(re.escape(f"{opener[0]}/{opener[1:]}"), re.IGNORECASE)


def _began_in_reasoning(rollout: Rollout, config: ReplyConfig) -> bool:
    was_cut = rollout.is_truncated and rollout.stop_condition != "completed"  # an agent may go on after a cut
    opens = was_cut if config.template_opens_reasoning is None else config.template_opens_reasoning
    # An engine with a reasoning parser takes the block out of the reply, and leaves no reply until it is closed.
    return opens and not (rollout.messages and rollout.messages[-1].get("reasoning_content"))
