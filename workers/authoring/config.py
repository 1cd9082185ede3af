"""The operator's settings for a taskset's tools and simulated user."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from envserver.workers.config import Choice, SideModel, checked_url
from envserver.workers.options import Options

Placement = Literal["beside", "shared", "runtime"]


class PlacementConfig(Options):
    """Where a toolset or a user runs."""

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

    _url = field_validator("url")(checked_url)

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.url and (self.placement or self.runtime):
            raise ValueError("give a url or a placement, not both")
        return self


class ToolsConfig(PlacementConfig):
    max_output: PositiveInt = 20_000
    """Characters of one result that the model reads: half from the start, half from the end."""


class UserConfig(PlacementConfig, SideModel):
    pass
