"""Answers a rollout's model calls with an earlier rollout's replies, so that its environment gets to the same state."""

from typing import NamedTuple

from envserver.protocol.output import Branch, Message, Prefix, RoutedExperts, Turn
from envserver.workers.authoring.rollout import MessageTree
from envserver.workers.errors import InvalidTask, ReplayDiverged
from envserver.workers.inference.calls import Generation, Tokens
from envserver.workers.serializable import to_serializable

_SHOWN = 200
_CUTS_OFF_A_USER = ("timeout", "context_length")


class _Recorded(NamedTuple):
    turn: Turn
    tree: MessageTree

    @property
    def conversation(self) -> list[Message]:
        """The messages that the turn replied to."""
        return self.tree.conversation(self.tree.parents[self.turn.message])

    def answers(self, conversation: list[Message]) -> bool:
        recorded = self.conversation
        if len(recorded) != len(conversation):
            return False
        pairs = zip(reversed(recorded), reversed(conversation), strict=True)
        return all(theirs == ours or theirs == to_serializable(ours) for theirs, ours in pairs)


def check_prefix(prefix: Prefix) -> None:
    """Raise InvalidTask unless every index in a request's prefix points where it should."""
    parent = prefix.rollout
    messages = parent.prompt + parent.completion
    parents = list(range(-1, len(messages) - 1)) if parent.parents is None else parent.parents
    trees = [(each.messages, each.parents, each.turns) for each in parent.untrained.values()]
    sizes = dict(enumerate(len(branch.token_ids) for branch in parent.branches))
    is_sound = 0 <= prefix.turns <= len(parent.trajectory) and all(
        turn.branch is None or 0 < turn.start < turn.end <= sizes.get(turn.branch, 0)
        for turn in parent.trajectory[: prefix.turns]
    )
    for said, before, turns in [(messages, parents, parent.trajectory), *trees]:
        is_sound &= len(before) == len(said) and all(-1 <= earlier < at for at, earlier in enumerate(before))
        is_sound &= all(0 <= turn.message < len(said) and "content" in said[turn.message] for turn in turns)
    if not is_sound:
        raise InvalidTask("the prefix's turns do not fit its messages and tokens", retryable=False)


class Replay:
    """Calls are matched to recorded turns by their messages, since calls that were open together may swap places."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.has_diverged = False
        self._is_live = False
        self._due: list[_Recorded] = []
        """To be replayed."""
        self._later: list[_Recorded] = []
        """What the earlier rollout went on to do. They show whether the environment gave the same last answer."""
        self._verdicts: list[_Recorded] = []
        parent = prefix.rollout
        messages = parent.prompt + parent.completion
        tree = MessageTree(messages, parent.parents or list(range(-1, len(messages) - 1)))
        for index, turn in enumerate(parent.trajectory):
            (self._due if index < prefix.turns else self._later).append(_Recorded(turn, tree))
        for transcript in parent.untrained.values():
            tree = MessageTree(transcript.messages, transcript.parents)
            for turn in transcript.turns:
                if turn.after <= prefix.turns:
                    self._due.append(_Recorded(turn, tree))
                elif turn.after <= len(parent.trajectory):
                    self._later.append(_Recorded(turn, tree))
                elif prefix.reuse_verdicts:
                    self._verdicts.append(_Recorded(turn, tree))

    def reply(self, agent: str, conversation: list[Message], *, is_running: bool = True) -> Generation | None:
        """Return the recorded reply to an agent's call, or None if the model has to answer it."""
        for recorded in (self._due, self._verdicts):
            for index, each in enumerate(recorded):
                if each.turn.agent == agent and each.answers(conversation):
                    return self._generation(recorded.pop(index))
        if is_running and not self._is_live:
            due, later = ([each for each in turns if each.turn.agent == agent] for turns in (self._due, self._later))
            if (due or later) and not any(each.answers(conversation) for each in later):
                self._diverge(_difference((due or later)[0].conversation, conversation))
                if due:
                    return self._generation(self._due.pop(self._due.index(due[0])))
        self._is_live |= is_running
        return None

    def ending(self) -> str:
        """Return the stop condition for a call past the last recorded turn, when nothing may be sampled."""
        reason = self.prefix.rollout.stop_condition or "completed"
        if reason == "completed":
            self._diverge("it asks the model for more turns than were recorded")
        return reason

    @property
    def cut_short_by(self) -> str | None:
        """What kept the earlier rollout from making another call, if it has to end here too."""
        reason = self.prefix.rollout.stop_condition
        return reason if self.prefix.replay_only and not self._due and reason in _CUTS_OFF_A_USER else None

    def check_all_replayed(self) -> None:
        """Raise if the harness has ended with recorded turns left over."""
        if self._due:
            self._diverge(f"it ended with {len(self._due)} of the recorded turns left")

    def _diverge(self, how: str) -> None:
        if not self.prefix.allow_divergence:
            raise ReplayDiverged(f"this is not how {self.prefix.rollout.rollout_id} went: {how}", retryable=False)
        self.has_diverged = True

    def _generation(self, recorded: _Recorded) -> Generation:
        turn = recorded.turn
        message = to_serializable(recorded.tree.messages[turn.message])  # a copy, since a group shares the prefix
        generation = Generation(message, turn.finish_reason, turn.usage)
        if turn.branch is not None:
            branch = self.prefix.rollout.branches[turn.branch]
            ids = branch.token_ids
            read, sampled = ids[: turn.start].tobytes(), ids[turn.start : turn.end].tobytes()
            generation.tokens = Tokens(read, sampled, bytes(len(sampled)))
            generation.experts = _experts(branch, turn.end - 1)
        return generation


def _experts(branch: Branch, rows: int) -> RoutedExperts | None:
    if (experts := branch.routed_experts) is None:
        return None
    size = len(experts.data) // experts.shape[0] * rows
    return RoutedExperts(experts.data[:size], experts.dtype, [rows, *experts.shape[1:]])


def _difference(recorded: list[Message], given: list[Message]) -> str:
    for index, (theirs, ours) in enumerate(zip(recorded, to_serializable(given), strict=False)):
        if theirs != ours:
            was, now = repr(theirs), repr(ours)
            start = max(0, next(at for at in range(len(was) + 1) if was[at : at + 1] != now[at : at + 1]) - _SHOWN // 4)
            return f"message {index} was {was[start : start + _SHOWN]}, and is now {now[start : start + _SHOWN]}"
    return f"a call had {len(recorded)} messages, and now has {len(given)}"
