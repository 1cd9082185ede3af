"""The settings of a command that takes some of `serve`'s options, and starts no server."""

from typing import Self

from pydantic import model_validator

from envserver._broker.config import ServeConfig
from envserver.workers.config import RolloutConfig

SERVER_ONLY = ServeConfig.model_fields.keys() - RolloutConfig.model_fields.keys() - {"taskset"}
"""The options that have no effect on a rollout, such as addresses and the number of workers."""


class ServerlessSettings(ServeConfig):
    """Reads the same file as `serve` does."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        """Replace the server's own check of its tasksets, workers and addresses."""
        return self
