"""A `verifiers` 0.4.0 taskset that stands for the tasks of a server behind `envserver gateway`.

Save it on the trainer's import path: the file's name is the taskset's id. It needs `verifiers` alone.
"""

from collections.abc import Iterator
from typing import Any

import msgpack
import verifiers.v1 as vf
import zmq

__all__ = ["ServedTaskset"]


class ServedData(vf.TaskData):
    """Names an example. Its prompt and its answer stay on the server."""

    taskset: str
    example_id: int
    fingerprint: str


class ServedTask(vf.Task[ServedData]):
    pass


class ServedConfig(vf.TasksetConfig):
    address: str = "tcp://127.0.0.1:5002"
    """The gateway's --listen address."""
    served: str | None = None
    """The taskset's name on the server, if it has several."""
    wait: float = 600
    """Seconds to wait for the gateway, and for the server behind it."""


class ServedTaskset(vf.Taskset[ServedTask, ServedConfig]):
    def load(self) -> Iterator[ServedTask]:
        served = self._describe()
        for example_id in range(served["size"]):
            data = ServedData(taskset=served["taskset"], example_id=example_id, fingerprint=served["fingerprint"])
            yield ServedTask(data, self.config.task)

    def _describe(self) -> dict[str, Any]:
        config = self.config
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(config.address)
            socket.send_multipart([b"shim", b"describe", msgpack.packb({"taskset": config.served})])
            if not socket.poll(int(config.wait * 1000)):
                raise TimeoutError(f"no envserver gateway answered at {config.address} in {config.wait:g} s")
            reply = msgpack.unpackb(socket.recv_multipart()[-1])
        if not reply["success"]:
            raise RuntimeError(reply["error"])
        return reply
