"""One episode of an environment, as the worker sees it: a fork runs the loop, and asks for what it needs."""

import asyncio
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import envserver
from envserver import Episode, Rollout, TasksetError
from envserver._verifiers.v0_4.host import start
from envserver._verifiers.v0_4.sandboxes import Sandboxes
from envserver.tasksets._published.child import Child, Fork

_POLICY = "policy"
_ORDINARY_ENDS = ("agent_completed", "user_closed")


class Package:
    def __init__(self, venv: Path | None, timeout: float, **settings: Any) -> None:
        self.child = Child(start.__name__, venv, settings)
        self.timeout = timeout
        self._is_single = self.child.facts["is_single"]
        self.agents: Sequence[str] = (_POLICY,) if self._is_single else tuple(self.child.facts["agents"])

    def agent(self, name: str) -> str:
        """Return our name for one of its agents. A plain taskset's is that of any taskset's one agent."""
        return _POLICY + name.removeprefix(name.partition("#")[0]) if self._is_single else name


class Play:
    """Plays one episode in a fork, and answers its requests. It is kept as `rollout.state`."""

    _episode: Episode
    _fork: Fork
    _serving: asyncio.Task[Any]

    def __init__(self, package: Package, index: int | None, data: dict[str, Any]) -> None:
        self.has_begun = False
        self._package = package
        self._request = {"index": index, "data": data}
        self._jobs: dict[object, asyncio.Task[None]] = {}
        self._runs: dict[str, Any] = {}
        self._untrained: set[str] = set()
        self._fault: BaseException | None = None
        self._clock = ExitStack()
        self._on_policy_time = 0
        self._last_heard = time.monotonic()

    async def run(self, episode: Episode) -> None:
        """Play the episode. A limit cancels only this wait, since the environment must finish to be scored."""
        self._episode, self._sandboxes = episode, Sandboxes(episode.rollout, self._package.timeout)
        self._clock.enter_context(episode.clock_stopped())
        self._fork = await self._package.child.fork()
        self._fork.send({"play": self._request | {"model": episode.session.model}})
        self._serving, self.has_begun = asyncio.create_task(self._serve()), True
        episode.on_close(self._close)
        self._conclude(await asyncio.shield(self._serving))

    async def finish(self, rollout: Rollout) -> None:
        if not self._runs:
            self._fork.send({"stop": rollout.stop_condition})
            self._conclude(await self._serving)

    async def score(self) -> Any:
        rewards = {name: run["reward"] for name, run in self._runs.items() if self._is_trained(name)}
        return rewards[_POLICY] if self._package.agents == (_POLICY,) and len(rewards) == 1 else rewards

    async def metrics(self) -> Any:
        return {
            metric if name == _POLICY else f"{metric}/{name}": value
            for name, run in self._runs.items()
            for metric, value in run["metrics"].items()
        }

    def _is_trained(self, name: str) -> bool:
        return name.partition("#")[0] in self._package.agents and name not in self._untrained

    def _conclude(self, result: dict[str, Any]) -> None:
        if "fault" in result:
            kind, message = result["fault"]
            raise getattr(envserver, kind)(message)
        rollout = self._episode.rollout
        self._runs = {self._package.agent(name): run for name, run in result["runs"].items()}
        for name, run in self._runs.items():
            if run["info"]:
                rollout.info |= run["info"] if name == _POLICY else {name: run["info"]}
            if self._is_trained(name):
                rollout.is_truncated |= run["is_truncated"] or run["stop_condition"] == "agent_timeout"
                if run["stop_condition"] not in (None, *_ORDINARY_ENDS) and rollout.turns:
                    self._episode.stop(run["stop_condition"])

    async def _serve(self) -> Any:
        """Answer the fork until its episode is over, and return the result."""
        try:
            while "done" not in (message := await self._receive()):
                if "clock" in message:
                    self._count_policy_time(message["clock"])
                elif "ask" in message:
                    self._start(message["id"], self._answer(message))
                elif "release" in message:
                    self._start(object(), self._sandboxes.release(message["release"]))
                elif job := self._jobs.get(message["cancel"]):
                    job.cancel()
        except asyncio.CancelledError:
            if self._fault:
                raise self._fault from None
            raise
        return message["done"]

    async def _receive(self) -> Any:
        timeout = self._package.timeout
        while True:
            try:
                async with asyncio.timeout(timeout / 4):
                    message = await self._fork.receive()
            except TimeoutError:
                if not (self._jobs or self._on_policy_time) and time.monotonic() - self._last_heard > timeout:
                    raise TasksetError(f"the environment's own code has run for {timeout:g} s") from None
            else:
                self._last_heard = time.monotonic()
                return message

    def _start(self, key: object, work: Coroutine[Any, Any, None]) -> None:
        def end(job: asyncio.Task[None]) -> None:
            del self._jobs[key]
            self._last_heard = time.monotonic()
            if not job.cancelled() and job.exception():  # the environment is not told, so it cannot score it
                self._fault = self._fault or job.exception()
                self._serving.cancel()

        self._jobs[key] = asyncio.create_task(work)
        self._jobs[key].add_done_callback(end)

    async def _answer(self, request: dict[str, Any]) -> None:
        if request["ask"] == "complete":
            value = await self._complete(**request["arguments"])
        else:
            value = await self._sandboxes.do(request["ask"], **request["arguments"])
        self._fork.send({"id": request["id"], "value": value})

    async def _complete(self, agent: str, train: bool, model: str | None, messages: Any, **rest: Any) -> Any:
        name, rollout = self._package.agent(agent), self._episode.rollout
        if not train:
            self._untrained.add(name)
        session = self._episode.agent(name, train=train, model=model)
        try:
            with self._policy_time():
                turn = await session.complete([_message(each) for each in messages], **rest)
        except Exception:
            if rollout.stop_condition is None:
                raise
            return {"stop": rollout.stop_condition}
        usage = turn.usage.prompt_tokens, turn.usage.completion_tokens
        return {"message": turn.message, "finish_reason": turn.finish_reason, "usage": usage}

    @contextmanager
    def _policy_time(self) -> Iterator[None]:
        self._count_policy_time(1)
        try:
            yield
        finally:
            self._count_policy_time(-1)

    def _count_policy_time(self, change: int) -> None:
        """Run the policy's clock while any agent is at work, and not while the environment sets up or scores."""
        self._on_policy_time += change
        self._clock.close()
        if not self._on_policy_time:
            self._clock.enter_context(self._episode.clock_stopped())

    async def _close(self) -> None:
        self._serving.cancel()
        for key, job in self._jobs.items():
            if isinstance(key, int):  # a request, and not a sandbox's removal
                job.cancel()
        [result, *_] = await asyncio.gather(self._serving, *self._jobs.values(), return_exceptions=True)
        if isinstance(result, dict) and "fault" not in result:
            self._package.child.keep(self._fork)
        else:
            self._fork.close()  # it then cancels the episode, which runs the environment's clean-up
        self._clock.close()
        await self._sandboxes.close()


def _message(wire: dict[str, Any]) -> dict[str, Any]:
    """Return a message as the session gave it, so that a conversation stays one branch."""
    return {name: value for name, value in wire.items() if value is not None} | {"content": wire.get("content") or ""}
