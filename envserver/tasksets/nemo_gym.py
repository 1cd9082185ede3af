"""Any NeMo Gym resources server, with its rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from envserver import DataConfig, Rollout, Row, Task, tasks_from_rows
from envserver.tasksets._published import nemo_host, responses
from envserver.tasksets._published.child import Child
from envserver.tasksets._published.nemo_worlds import SteppedWorld, VerifiedWorld
from envserver.tasksets._published.remote import HttpServerConfig
from envserver.tasksets._published.steps import Stepped, StepsConfig, World
from envserver.tasksets._shared.on_demand import OnDemand

_REQUEST = "responses_create_params"


class NemoTask(Task):
    row: dict[str, Any]
    """As NeMo Gym stores it. The prompt is made from it."""

    @model_validator(mode="before")
    @classmethod
    def _add_prompt(cls, given: Any) -> Any:
        if not isinstance(row := given.get("row"), dict):
            return given
        if not isinstance(request := row.get(_REQUEST), dict):
            raise ValueError(f"{_REQUEST} must be a JSON object")
        try:
            responses.tools(request), responses.options(request)
            return given | {"prompt": responses.prompt(request)}
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{_REQUEST} is not a Responses API request ({error!r})") from None


class NemoConfig(HttpServerConfig, StepsConfig, DataConfig):
    server: str | None = None
    """A resources server for each worker to start: one of NeMo Gym's by name, or a folder with an app.py."""
    venv: Path | None = None
    """The virtual environment that has nemo-gym, for that server. It needs no envserver."""
    config: str | None = None
    """Which file in that server's configs folder to use, without .yaml. By default, the one of its own name."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Settings of that server to override, as a JSON object."""
    data: str = ""
    """The rows: a JSONL file or a Hugging Face data set id. By default, that server's examples."""
    kind: Literal["verify", "steps"] | None = None
    """Whether it has /seed_session, tools and /verify, or /reset and /step. By default this is found out."""

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.url) == bool(self.server):
            raise ValueError("give either a url or a server")
        if self.url and not self.data:
            raise ValueError("a url needs data beside it")
        if self.url and (self.venv or self.config or self.args):
            raise ValueError("venv, config and args are for a server that is started here, and not for a url")
        return self


class NemoGym(Stepped[NemoTask, NemoConfig]):
    """Any NeMo Gym resources server with its rows, by its URL, or started here without Ray."""

    def __init__(self, config: NemoConfig) -> None:
        super().__init__(config)
        settings = config.model_dump(include={"server", "config", "args", "kind"})
        self._child = Child(nemo_host.__name__, config.venv, settings) if config.server else None
        self._facts = self._child.facts if self._child else {}
        self._kind = config.kind or self._facts.get("kind") or self._kind_by_routes()

    def load_tasks(self) -> Sequence[NemoTask]:
        rows = self.config.model_copy(update={"data": self.config.data or self._facts["examples"]})
        tasks = tasks_from_rows(rows, _task, [_REQUEST])
        digest = getattr(tasks, "fingerprint", None) or json.dumps([task.row for task in tasks], default=str)
        return OnDemand(len(tasks), tasks.__getitem__, f"{digest} {self._facts.get('digest')} {self.config.args}")

    def world(self, task: NemoTask, rollout: Rollout) -> World:
        cls = SteppedWorld if self._kind == "steps" else VerifiedWorld
        world = cls(self.config, self.config.session(), self._locate, task.row)
        world.max_steps = self._facts.get("max_steps") or world.max_steps
        return world

    async def _locate(self) -> str:
        if self._child:
            await self._child.revive()
        return self.config.url or self._child.facts["url"]  # type: ignore[union-attr]

    def _kind_by_routes(self) -> str:
        server = self.config.model_copy(update={"url": self.config.url or self._facts["url"]})
        routes = server.read_at_start("/openapi.json").get("paths", {})
        return "steps" if "/reset" in routes and "/verify" not in routes else "verify"


def _task(row: Row) -> NemoTask:
    return NemoTask(row=dict(row))
