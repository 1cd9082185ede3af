"""Loads an environment and its shared tools once, and plays its episodes in forks."""

import asyncio
import gc
import hashlib
import importlib
import itertools
import json
import os
import socket
import sys
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any

import pydantic
from verifiers.v1 import Agent, Agents, ModelContext
from verifiers.v1.configs.agent import agent_config_fields, resolve_agent
from verifiers.v1.dialects.chat import ChatDialect
from verifiers.v1.envs.single_agent import SingleAgentEnv
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from envserver._verifiers.v0_4.host import chat, guards, model, results, runtime
from envserver._verifiers.v0_4.host.link import link
from envserver.tasksets._published.hosting import Parent, Refusal, explain

_ENDLESS_SIZE = 1000


def serve(parent: Parent) -> None:
    host = Host(parent.settings["env"], parent.settings["args"], parent.settings["limit"])
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    try:
        agents = loop.run_until_complete(host.agents())
        shared = loop.run_until_complete(stack.enter_async_context(host.env.shared_tools()))
        host.env.shared_tools = lambda: nullcontext(shared)  # every fork borrows these
        host.warm_up(bool(shared))
        parent.answer(**agents, **host.describe_tasks())
        parent.fork_on_request(lambda connection: asyncio.run(host.play_all(connection)))
    finally:
        loop.run_until_complete(stack.aclose())


class Host:
    def __init__(self, name: str, arguments: dict[str, Any], limit: int | None) -> None:
        # Their tool servers start in another folder, and must find a module that is in this one.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
        self._named_runtimes = {path: kind for path, kind in guards.leaves(arguments) if path.endswith("runtime.type")}
        self._asked_for = set(self._named_runtimes.values())
        clients = guards.Clients(arguments)
        guards.forbid_skipping()
        runtime.install(self._asked_for)
        model.install()
        chat.install()
        try:
            config = resolve_env_config(arguments | {"taskset": arguments.get("taskset", {}) | {"id": name}})
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise Refusal(f"--taskset.args: {'; '.join(problems)}") from None
        clients.check(config)
        self.env = load_environment(config)
        endless = limit is None and not self.env.taskset.bounded
        self._tasks = list(itertools.islice(self.env.taskset, _ENDLESS_SIZE if endless else limit))

    async def agents(self) -> dict[str, Any]:
        """Check each seat, and find those that are trained, which only the environment's `setup` can say."""
        config = self.env.config
        harnesses, seats = config.agent_harnesses(), agent_config_fields(config)
        agents = Agents(
            config,
            lambda name, seat: Agent(resolve_agent(seat, model="policy", client=model.CONFIG, harness=harnesses[name])),
        )
        await self.env.setup(agents)
        runs_commands = [self._check_seat(name, seat, getattr(agents, name).harness) for name, seat in seats.items()]
        trained = [
            name for name, seat in seats.items() if getattr(agents, name).trainable and not (seat.model or seat.client)
        ]
        if not trained:
            raise Refusal("none of its agents is played by the policy and trainable")
        is_single = isinstance(self.env, SingleAgentEnv) and len(seats) == 1
        return {"agents": trained, "is_single": is_single, "runs_commands": any(runs_commands)}

    def _check_seat(self, name: str, seat: Any, harness: Any) -> bool:
        """Refuse a seat that cannot work here, and return whether its policy runs commands in the worker's sandbox."""
        kind = seat.runtime.type
        is_ours = kind in runtime.VENDORS and kind not in self._asked_for
        if kind in runtime.VENDORS and not is_ours and f"{name}.runtime.type" not in self._named_runtimes:
            raise Refusal(
                f"{name} would run on {kind} too, since another seat does; name its runtime in --taskset.args"
            )
        if isinstance(harness, chat.HARNESSES):
            compaction = getattr(harness.config, "compaction", None)
            if getattr(harness.config, "search", False) or (compaction and compaction.summarize_at_tokens):
                raise Refusal(f"{name}: the bash harness has no search and no compaction here")
        elif is_ours and (
            harness.NEEDS_CONTAINER or harness.EXECUTES_CODE
        ):  # a program, which calls the model from inside
            problem = f"the {harness.config.id} harness needs one of verifiers' own runtimes"
            raise Refusal(f"{problem}; give --taskset.args '{json.dumps({name: {'runtime': {'type': 'docker'}}})}'")
        return is_ours and bool(harness.EXECUTES_CODE)

    def describe_tasks(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.env.config.model_dump_json().encode())
        for cls in (type(self.env), type(self.env.taskset), self.env.taskset.task_type()):
            digest.update(Path(sys.modules[cls.__module__].__file__ or "").read_bytes())
        for task in self._tasks:
            digest.update(task.hash.encode())
        is_ours = not self._asked_for
        tasks = [[getattr(task.data, "answer", None), task.data.image if is_ours else None] for task in self._tasks]
        return {"tasks": tasks, "digest": digest.hexdigest()}

    def warm_up(self, has_shared_tools: bool) -> None:
        """Do now what each fork would otherwise do for itself, and keep the collector off the pages that they share."""
        answer = {"message": {"role": "assistant", "content": ""}, "finish_reason": "stop", "usage": (0, 0)}
        model.response(ChatDialect(), "policy", answer)
        if has_shared_tools or any(task.toolsets(task.config) for task in self._tasks[:1]):
            importlib.import_module("mcp.client.streamable_http")
        gc.collect()
        gc.freeze()

    async def play_all(self, connection: socket.socket) -> None:
        playing = None
        async with AsyncExitStack() as serving:
            serving.push_async_callback(chat.http().close)
            try:
                async for request in link.requests(connection):
                    playing = asyncio.create_task(self._play(request, None if playing else serving))
            finally:
                if playing and playing.cancel():
                    await asyncio.wait([playing])

    async def _play(self, request: dict[str, Any], serving: AsyncExitStack | None) -> None:
        playing = link.playing
        try:
            if serving:
                await serving.enter_async_context(self.env.serving())
            context = ModelContext(request["model"], model.CONFIG)
            episode = await self.env.run_episode(self._task(request), context, on_trace=playing.add)
            link.tell(done=results.result(episode, playing))
        except Exception as error:
            link.tell(done={"fault": ("TasksetError", explain(error))})

    def _task(self, request: dict[str, Any]) -> Any:
        if request["index"] is not None:
            return self._tasks[request["index"]]
        cls = self.env.taskset.task_type()
        return cls(cls.data_type().model_validate(request["data"]), self.env.config.taskset.task)
