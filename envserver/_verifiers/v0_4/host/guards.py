"""Keeps `verifiers` from calling its vendor's service unasked, and from leaving a reward out."""

import inspect
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel
from verifiers.v1.clients import BaseClientConfig, base
from verifiers.v1.clients import eval as relay
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.task import Task

from envserver._verifiers.v0_4.host.link import link
from envserver.tasksets._published.hosting import Refusal

_NOWHERE = "unset://no-base-url-was-given"


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `value` and all that is nested in it, each with its dotted path."""
    yield path, value
    if isinstance(value, BaseModel | dict | list):
        for name, inner in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from leaves(inner, f"{path}.{name}".lstrip("."))


class Clients:
    """Refuses a judge's or a seat's client that has no URL, since it would call the vendor."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._asked_for = {value for _, value in leaves(arguments) if isinstance(value, str)}
        # Tool servers are processes of their own, and this variable is the default there too.
        if (default := os.environ.setdefault("PRIME_INFERENCE_URL", _NOWHERE)) != _NOWHERE:
            self._asked_for.add(default)
        build = base.build_async_httpx

        def build_if_asked_for(config: Any) -> Any:
            if self._is_unasked(config):
                problem = "the environment made a client for its vendor's service; set PRIME_INFERENCE_URL to allow one"
                raise link.playing.fail("TasksetError", problem)
            return build(config)

        base.build_async_httpx = relay.build_async_httpx = build_if_asked_for

    def check(self, config: Any) -> None:
        for path, value in leaves(config):
            if isinstance(value, BaseClientConfig) and self._is_unasked(value):
                raise Refusal(f"{path} would call its vendor's service; give it a base_url in --taskset.args")

    def _is_unasked(self, config: Any) -> bool:
        is_vendors = f".{urlsplit(config.base_url).hostname}".endswith(f".{PRIME_INFERENCE_HOST}")
        return config.base_url == _NOWHERE or (is_vendors and config.base_url not in self._asked_for)


def forbid_skipping() -> None:
    """Make `Task.score` fail if a reward needs a runtime and has none. Theirs leaves that reward out."""
    score = Task.score

    async def score_all(self: Any, trace: Any, runtime: Any = None) -> None:
        if runtime is None and not self.scoring_deferred:
            # A metric counts too, since a reward may read it.
            for scorer in (*self.hooks("reward"), *self.hooks("metric"), *(j.score for j in self.plugged_judges())):
                parameter = inspect.signature(scorer).parameters.get("runtime")
                if parameter and parameter.default is parameter.empty:
                    raise link.playing.fail("ScoringError", f"{scorer.__name__} needs a runtime, and was given none")
        await score(self, trace, runtime)

    Task.score = score_all
