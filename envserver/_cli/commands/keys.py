"""`envserver keys`."""

from envserver._broker.access import make_keys
from envserver._broker.config import Folder
from envserver._cli.commands import Command
from envserver.workers.options import Options


class KeysSettings(Options):
    dir: Folder
    """The folder to give to `envserver serve --keys`. Keys that it already holds are kept."""
    client: tuple[str, ...] = ()
    """Make a key for each of these trainers. With neither --client nor --worker, one of each is made."""
    worker: tuple[str, ...] = ()
    """Make a key for each of these worker hosts."""


def _run(settings: KeysSettings) -> None:
    clients, workers = list(settings.client), list(settings.worker)
    if not clients and not workers:
        clients, workers = ["client"], ["worker"]
    for path in make_keys(settings.dir, clients, workers):
        print(path)


COMMAND = Command(KeysSettings, _run, argument="dir")
