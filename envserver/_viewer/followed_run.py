"""Keeps the index and the metadata of a run up to date while it is being written."""

import asyncio
from contextlib import suppress
from pathlib import Path

import structlog

from envserver._evaluation.saved_run import RESULTS, read_metadata, run_folder
from envserver._viewer.index import Index
from envserver._viewer.tokens import find_tokenizer
from envserver.workers.errors import ConfigError

_FOLLOW_SECONDS = 0.5

log = structlog.get_logger()


class FollowedRun:
    def __init__(self, path: Path, tokenizer: str | None) -> None:
        self.folder = run_folder(path)
        self.metadata = read_metadata(self.folder)
        self.tokenizer = find_tokenizer(tokenizer, self.metadata)
        self.index = Index(self.folder / RESULTS).caught_up()

    @property
    def pass_reward(self) -> float:
        return float(self.metadata.settings.get("pass_reward", 1.0))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(0 if self.index.loading else _FOLLOW_SECONDS)
            try:
                await asyncio.to_thread(self._catch_up)
            except OSError as error:
                log.warning("the results cannot be read", reason=str(error))
                await asyncio.sleep(10 * _FOLLOW_SECONDS)

    def _catch_up(self) -> None:
        metadata = self.metadata
        with suppress(ConfigError):  # the folder is being replaced, or has gone
            metadata = read_metadata(self.folder)  # first, so that a run is never finished with rows still unseen
        self.index, self.metadata = self.index.caught_up(), metadata
