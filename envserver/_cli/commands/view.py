"""`envserver view`."""

import socket

from aiohttp import web
from pydantic import Field

from envserver._broker.config import Folder
from envserver._cli.commands import Command
from envserver._viewer.followed_run import FollowedRun
from envserver._viewer.server import application
from envserver.workers.errors import ConfigError
from envserver.workers.options import Options


class ViewSettings(Options):
    dir: Folder
    """The folder of `eval --output`, `serve --record` or save_rollouts. The run may still be going."""
    against: Folder | None = None
    """Another run, to compare it with task by task."""
    port: int = Field(0, ge=0, le=65535)
    """On loopback. 0 picks a free one."""
    tokenizer: str | None = None
    """A folder, or a hub id to download, for showing tokens as text. By default the run's, if it is on this machine."""


def _run(settings: ViewSettings) -> None:
    with _listen(settings.port) as listener:
        runs = [FollowedRun(path, settings.tokenizer) for path in (settings.dir, settings.against) if path]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        web.run_app(
            application(runs),
            sock=listener,
            access_log=None,
            shutdown_timeout=1,
            print=lambda _: print(url, flush=True),
        )


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port}: {error.strerror}; choose another --port") from None


COMMAND = Command(ViewSettings, _run, argument="dir")
