"""`envserver model`."""

import asyncio
from typing import Literal, Self

from pydantic import model_validator

from envserver._broker.config import Address, is_local
from envserver._cli.commands import Command
from envserver._embedded import DEFAULT_MODEL
from envserver._embedded.serving import serve
from envserver.workers.options import Options


class ModelSettings(Options):
    model: str = DEFAULT_MODEL
    """A hub id or a folder."""
    listen: Address = "tcp://127.0.0.1:8000"
    """HOST:PORT. Port 0 picks a free one. The base URL is printed once the model has loaded."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Raw logprobs are the model's own. Processed ones are from after penalties, temperature and truncation."""
    insecure: bool = False
    """Allow an address other than loopback. The model asks for no key."""

    @model_validator(mode="after")
    def _can_listen(self) -> Self:
        if not self.listen.startswith("tcp://"):
            raise ValueError("--listen takes HOST:PORT")
        if not (is_local(self.listen) or self.insecure):
            raise ValueError(f"{self.listen} is not loopback, and the model asks for no key: give --insecure")
        return self


def _run(settings: ModelSettings) -> None:
    host, _, port = settings.listen.removeprefix("tcp://").rpartition(":")
    processed_logprobs = settings.logprobs_mode == "processed_logprobs"
    asyncio.run(serve(settings.model, "0.0.0.0" if host == "*" else host, int(port), processed_logprobs))


COMMAND = Command(ModelSettings, _run, argument="model")
