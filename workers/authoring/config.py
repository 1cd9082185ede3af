"""The operator's settings for what surrounds the policy: tools, the user, and models that are not trained."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from envserver.workers.config import Choice
from envserver.workers.options import Options

Placement = Literal["beside", "shared", "runtime"]


def _checked_url(url: str | None) -> str | None:
    if url is not None and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
        raise ValueError(f"{url!r} is not an http:// or https:// URL")
    return url


class Placing(Options):
    placement: Placement | None = None
    """Where it runs: beside (the harness), shared (by a worker's rollouts) or runtime (a sandbox of its own)."""
    runtime: Choice | None = None
    """The runtime for placement `runtime`. By default, the harness's."""
    url: str | None = None
    """An MCP server to use in its place."""
    token_var: str | None = None
    """The environment variable that holds that MCP server's bearer token."""
    timeout: PositiveFloat | None = None
    """Seconds for one call."""

    _url = field_validator("url")(_checked_url)

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.url and (self.placement or self.runtime):
            raise ValueError("give a url or a placement, not both")
        return self


class ToolsConfig(Placing):
    max_output: PositiveInt = 20_000
    """Characters of one result that the model reads: half from the start, half from the end."""


class SideModel(Options):
    """A model that takes part in a rollout and is never trained."""

    model: str | None = None
    """By default, the server's own."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1. By default, the server's own."""
    api_key_var: str | None = None
    """The environment variable that holds its key. The server's own key goes to the server's own URL alone."""
    temperature: NonNegativeFloat | None = None
    """By default, the endpoint's."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default, the endpoint's limit."""

    _inference_url = field_validator("inference_url")(_checked_url)

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.inference_url and not self.model:
            raise ValueError("an inference-url needs a model beside it")
        return self


class UserConfig(Placing, SideModel):
    pass
