"""One of the worker's sandboxes, in the place of a vendor's. It starts on first use, so a chat pays for none."""

import base64
from typing import Any

from verifiers.v1 import runtimes
from verifiers.v1.errors import SandboxError

from envserver._verifiers.v0_4.host.link import link

VENDORS = {"prime": "Prime", "modal": "Modal", "e2b": "E2B"}
"""The `type` of each runtime that is a paid service, and how its classes' names begin."""


class WorkerRuntime(runtimes.Runtime):
    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = getattr(runtimes, f"{VENDORS[config.type]}RuntimeInfo")(**config.model_dump())

    async def start(self) -> None:
        config, defaults = self.config, type(self.config)()
        given = {name: value for name, value in config if value != getattr(defaults, name)}
        if given.get("gpu") or (self.network_restricted and config.allow):
            what = "a GPU" if given.get("gpu") else "a list of allowed or blocked hosts"
            raise link.playing.fail("SandboxError", f"the task needs {what}; name one of verifiers' runtimes for it")
        self._sandbox = {
            "image": given.get("image"),
            "workdir": given.get("workdir") or ("/app" if "image" in given else None),
            "cpus": given.get("cpu"),
            "memory": int(given["memory"] * 2**30) if "memory" in given else None,
            "network": "none" if self.network_restricted else None,
        }

    async def teardown(self) -> None:
        link.tell(release=self.name)

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        return runtimes.ProgramResult(*await self._ask("run", argv=argv, env=self.process_env(env)))

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        return base64.b64decode(await self._ask("read", path=path, limit=max_bytes))

    async def write(self, path: str, data: bytes) -> None:
        await self._ask("write", path=path, data=base64.b64encode(data).decode())

    async def _ask(self, what: str, **arguments: Any) -> Any:
        answer = await link.ask(what, name=self.name, sandbox=self._sandbox, **arguments)
        if isinstance(answer, dict):
            raise SandboxError(answer["refused"])
        return answer


def install(asked_for: set[str]) -> None:
    """Take the place of each vendor's runtime that the operator has not named, wherever it might be started."""
    for kind in VENDORS.keys() - asked_for:
        setattr(runtimes, f"{VENDORS[kind]}Runtime", WorkerRuntime)
