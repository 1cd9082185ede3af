"""What a `verifiers` client asks, in our terms."""

import hashlib
import json
from typing import Any

import msgspec
from msgspec import Struct

from envserver.protocol.errors import RequestError
from envserver.protocol.messages import ServerInfo
from envserver.protocol.request import SAMPLING_FIELDS

_SHIM = "the trainer must load the taskset that `envserver gateway --print-shim` writes"


class _ModelClient(Struct):
    """The model client that a `verifiers` request names. Its URL, key and headers are never read."""

    type: str = "eval"


class RunRequest(Struct):
    task_data: dict[str, Any]
    client: _ModelClient
    model: str
    sampling: dict[str, Any]


class CancelRequest(Struct):
    request_id: str


class Describe(Struct):
    """The shim's own request."""

    taskset: str | None = None


class Example(Struct):
    """The fields of the shim's task data that say which example it stands for."""

    taskset: str
    example_id: int
    fingerprint: str


def describe(request: Describe, info: ServerInfo) -> dict[str, Any]:
    name = request.taskset or (next(iter(info.tasksets)) if len(info.tasksets) == 1 else None)
    if name is None or name not in info.tasksets:
        raise RequestError("unknown_taskset", f"set the shim's `served` to one of: {', '.join(info.tasksets)}")
    taskset = info.tasksets[name]
    if taskset.scores_groups:
        raise RequestError("bad_n", f"{name} has group rewards, and this wire asks for one rollout at a time")
    return {"taskset": name, "size": taskset.size, "fingerprint": taskset.fingerprint}


def example_of(run: RunRequest, info: ServerInfo) -> Example:
    """Returns the example that a request names. Refuses a request that would be trained on as something it is not."""
    try:
        example = msgspec.convert(run.task_data, Example)
    except msgspec.ValidationError as error:
        raise RequestError("invalid", f"{_SHIM} ({error})") from None
    if describe(Describe(example.taskset), info)["fingerprint"] != example.fingerprint:
        raise RequestError("invalid", f"the tasks of {example.taskset} have changed since the trainer loaded them")
    if run.task_data.get("prompt") is not None or run.task_data.get("system_prompt") is not None:
        raise RequestError("invalid", "prompts are the server's, so a task cannot set prompt or system_prompt")
    if run.client.type == "train" and not info.endpoint.token_ids:
        raise RequestError("invalid", "the inference server gives no token ids, so there is nothing to train on")
    return example


def sampling_of(run: RunRequest) -> dict[str, Any]:
    """Returns a request's sampling values. `verifiers` sends the engine's own fields beside the standard ones."""
    given = {name: value for name, value in run.sampling.items() if value is not None}
    standard = SAMPLING_FIELDS - {"extra_body"}
    extra = {name: value for name, value in given.items() if name not in standard}
    return {name: value for name, value in given.items() if name in standard} | {"extra_body": extra}


def task_of(run: RunRequest) -> dict[str, Any]:
    """Returns the task to echo in the reply. prime-rl checks its key and hash against those that it sent."""
    digest = hashlib.sha256(json.dumps(_without_nulls(run.task_data), sort_keys=True).encode()).hexdigest()
    return {"type": "ServedTask", "data": run.task_data, "key": digest, "hash": digest}


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in data.items()
        if value is not None
    }
