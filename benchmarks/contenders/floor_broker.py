"""The floor's broker: it starts the workers, then libzmq's own proxy relays each frame, with no Python in between."""

import subprocess
import sys

import zmq

from benchmarks.job import Job


def main() -> None:
    job = Job.from_argument()
    context = zmq.Context()
    clients, workers = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    clients.hwm = workers.hwm = 0
    clients.bind(job.address)
    workers.bind("ipc://*")
    worker = [sys.executable, "-m", "benchmarks.contenders.floor_worker", job.to_argument(), workers.last_endpoint]
    for _ in range(job.workers):
        subprocess.Popen([*worker, *sys.argv[2:]])
    zmq.proxy(clients, workers)


if __name__ == "__main__":
    main()
