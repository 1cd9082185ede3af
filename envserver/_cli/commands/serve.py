"""`envserver serve`."""

import gc
import os
import sys

import uvloop

from envserver._broker.config import ServeConfig
from envserver._cli.commands import Command
from envserver._cli.parsing.settings import read_settings


def _read_again() -> ServeConfig:
    config = read_settings(COMMAND, sys.argv[2:], os.environ)
    assert isinstance(config, ServeConfig)
    return config


async def _serve(config: ServeConfig) -> None:
    from envserver._server.server import Server  # not needed for --help

    async with Server(config) as server:
        gc.freeze()  # modules live for ever, and frequent collections would keep walking the open requests
        gc.set_threshold(20_000)
        await server.run_until_signalled(_read_again)


COMMAND: Command = Command(ServeConfig, lambda config: uvloop.run(_serve(config)), argument="taskset")
