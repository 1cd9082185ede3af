"""Simulated users."""

from abc import ABC, abstractmethod
from typing import Any

from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.toolset import ConfigT, Hosted


class User(Hosted[ConfigT], ABC):
    """The other side of the conversation. Its words are read by the policy, and never trained."""

    @abstractmethod
    def respond(self, rollout: Rollout) -> Any:
        """Return the next message: text, a list of text and `Image`s, or `Improvise(...)`. None ends the conversation.

        It is asked after each reply that calls no tool, and first of all when the task has no prompt.
        """
