"""Runs a worker's half of a request in the test's own process, against a real HTTP engine."""

import contextlib
import sys
import types
import uuid

import msgspec

from envserver.protocol.messages import Run
from envserver.protocol.output import RolloutOutput
from envserver.protocol.request import RunSpec
from envserver.workers.config import RolloutConfig
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, run_job
from envserver.workers.running.outputs import encode_outputs
from envserver.workers.running.services import Services
from envserver.workers.scoring.grader_pool import Graders


def name_of(cls):
    """A name under which the plugin loader finds a class that a test defined."""
    module = types.ModuleType(f"plugin_{uuid.uuid4().hex}")
    module.Plugin = cls
    sys.modules[module.__name__] = module
    return f"{module.__name__}:Plugin"


def _spec(fields, prefix):
    spec = msgspec.structs.replace(msgspec.convert(fields, RunSpec), prefix=prefix)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=RunSpec) if prefix else spec


@contextlib.asynccontextmanager
async def worker(taskset, url, taskset_options=None, **settings):
    """Yields `await run(example_id, n=1, sampling={...}, ...)`, which returns the outputs as a client decodes them."""
    choice = {"name": taskset if isinstance(taskset, str) else name_of(taskset), **(taskset_options or {})}
    settings.setdefault("retries", {"model": {"first_wait": 0.01}})
    config = RolloutConfig.parse({"tasksets": {"test": choice}, "inference_url": url, **settings})
    environment = Environment("test", config.tasksets["test"], config)
    services = Services(config, Graders(environment.rubric.plain_methods, config.worker.graders))

    async def run(example_id=0, n=1, prefix=None, **spec):
        request = Run(0, "test", example_id, uuid.uuid4().hex, n)
        outputs = await run_job(Job(request, _spec(spec, prefix), 1, environment, services))
        return msgspec.msgpack.decode(encode_outputs(outputs), type=list[RolloutOutput])

    try:
        await services.connect([environment.needs])
        run.endpoint = services.inference.endpoint
        await environment.start()
        yield run
    finally:
        await environment.close()
        await services.close()


async def rollout(taskset, url, example_id=0, sampling=None, **settings):
    async with worker(taskset, url, **settings) as run:
        [output] = await run(example_id, sampling=sampling or {})
        return output
