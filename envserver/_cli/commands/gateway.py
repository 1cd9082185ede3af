"""`envserver gateway`."""

from importlib.resources import files
from pathlib import Path
from typing import Self

import structlog
import uvloop
from pydantic import NonNegativeFloat, model_validator

from envserver._broker.config import Address, is_local
from envserver._cli.commands import Command
from envserver.protocol.client import AsyncClient
from envserver.protocol.messages import DEFAULT_ADDRESS
from envserver.workers.options import Options

log = structlog.get_logger()

_SERVER_WAIT = 600.0


class GatewaySettings(Options):
    server: Address = DEFAULT_ADDRESS
    """The server's --bind address."""
    key: Path | None = None
    """A client key from `envserver keys`, if the server has keys."""
    listen: Address = "tcp://127.0.0.1:5002"
    """Where verifiers clients connect. Port 0 picks a free one."""
    insecure: bool = False
    """Allow an address other than loopback. This wire has no keys and no encryption."""
    drain_wait: NonNegativeFloat = 600
    """Seconds that running rollouts get to finish after SIGTERM."""
    print_shim: bool = False
    """Print the taskset module that the trainer must load, and exit."""

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if not is_local(self.listen) and not self.insecure:
            raise ValueError(f"{self.listen} is not loopback, and this wire has no keys: give --insecure to allow it")
        return self


async def _serve(settings: GatewaySettings) -> None:
    from envserver._server.signals import Signals  # not needed for --help
    from envserver._verifiers.gateway.server import Gateway

    async with AsyncClient(settings.server, key=settings.key, connect_timeout=_SERVER_WAIT) as client:
        gateway = Gateway(client, settings.listen)
        with Signals() as signals:
            try:
                log.info("ready", address=gateway.address, server=settings.server)
                await signals.first()
                gateway.is_draining = True
                await signals.drain(gateway.is_idle, settings.drain_wait)
            finally:
                await gateway.close()


def _run(settings: GatewaySettings) -> None:
    if settings.print_shim:
        print(files("envserver._verifiers.gateway").joinpath("shim.py").read_text(encoding="utf-8"), end="")
    else:
        uvloop.run(_serve(settings))


COMMAND = Command(GatewaySettings, _run)
