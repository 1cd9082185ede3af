"""`envserver worker`."""

import uvloop

from envserver._cli.commands import Command
from envserver._server.remote import WorkerHostConfig, run_workers

COMMAND = Command(WorkerHostConfig, lambda config: uvloop.run(run_workers(config)))
