"""One rollout of an environment, from its first model call to its rubric's clean-up."""

import asyncio
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import structlog
import verifiers as vf

from envserver._verifiers.v0_1.client import SessionClient
from envserver._verifiers.v0_1.package import Package, has_own_score_rollout, scores_itself
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.errors import RolloutFault, SandboxError, TasksetError
from envserver.workers.harnesses.episode import Episode
from envserver.workers.user_code import Blame, explain

log = structlog.get_logger()

_CLEANUP_WAIT = 60.0


class Play(Mapping[str, Any]):
    """Plays one rollout. It is kept as `rollout.state`, and maps to the environment's state for state columns."""

    _env: Any
    _client: SessionClient
    _playing: asyncio.Task[None]

    def __init__(self, package: Package, row: dict[str, Any]) -> None:
        self.has_begun = False
        self._package = package
        self._row = row
        self._state: Any = {}
        self._waits_for_group = False
        self._scored = asyncio.Event()

    def __getitem__(self, name: str) -> Any:
        return self._state[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._state

    def __len__(self) -> int:
        return len(self._state)

    async def run(self, episode: Episode) -> None:
        """Play the episode. A limit cancels only this wait, since the environment must finish to be scored."""
        task = episode.task
        # A task that came in a request has no row, so its own fields make one.
        fields = {"example_id": 0, "prompt": episode.messages, "answer": task.answer, "info": task.info}
        given = {name: value for name, value in fields.items() if value is not None}
        self._env, row = self._package.route(given | self._row)
        self._client, self.has_begun = SessionClient(episode.session), True
        self._playing = asyncio.create_task(self._play(row, episode.session.model))
        episode.on_close(self._close)
        await asyncio.shield(self._playing)

    async def finish(self, rollout: Rollout) -> None:
        """Waits for the environment to end, and copies what it says of its ending to the rollout."""
        if rollout.stop_condition == "timeout" and not self._is_ending() and not scores_itself(self._env):
            await self._interrupt()
        if not self._playing.cancelled():
            await self._playing
        if self.get("timed_out"):
            rollout.stop_condition, rollout.is_truncated = "timeout", True
        rollout.is_truncated |= bool(self.get("is_truncated"))
        if isinstance(info := self.get("info"), dict):
            rollout.info = info
        self._waits_for_group = self._package.scores_groups

    async def score(self) -> Any:
        if has_own_score_rollout(self._env):
            await self._env.rubric.score_rollout(self._state)
        elif not scores_itself(self._env):
            await self._env.rubric.score_group([self._state])  # unlike score_rollout, it accepts an empty rubric
        self._scored.set()
        return self["reward"]

    async def metrics(self) -> Any:
        await self._scored.wait()
        return self["metrics"] or {}

    async def _play(self, row: dict[str, Any], model: str) -> None:
        sampling = copy.deepcopy(self._package.sampling)
        try:
            with Blame(TasksetError, "the environment"):
                self._state = await self._env.rollout(row, self._client, model, sampling)
        finally:
            self._state = self._state or self._client.state or {}
        if fault := _fault(self.get("error")):
            raise fault

    def _is_ending(self) -> bool:
        """Tell whether the environment is already finishing, when a cancellation would cut its clean-up short."""
        return self._client.was_refused or bool(self._client.state and self._client.state.get("is_completed"))

    async def _interrupt(self) -> None:
        if self._playing.cancel():
            await asyncio.wait([self._playing])

    async def _close(self) -> None:
        """Runs after scoring, and after a fault or a cancellation too, which `finalize` does not."""
        if self._is_ending() and not self._playing.done():
            await asyncio.wait([self._playing], timeout=_CLEANUP_WAIT)
        await self._interrupt()
        if not self._playing.cancelled():
            self._playing.exception()  # the rollout has its error already
        if not self._waits_for_group:
            await self._clean_up()

    async def _clean_up(self) -> None:
        try:
            if self._state:
                await self._env.rubric.cleanup(self._state)
        except Exception as error:  # the reward does not depend on it
            log.warning("a rubric's cleanup failed", error=explain(error))


async def score_together(plays: list[Play]) -> list[Any]:
    env = plays[0]._env
    try:
        if not scores_itself(env):
            await env.rubric.score_group([play._state for play in plays])
        return [play["reward"] for play in plays]
    finally:
        for play in plays:
            await play._clean_up()


def _fault(error: Any) -> RolloutFault | None:
    """`verifiers` scores a rollout whatever ended it. Only a malformed tool call is surely the policy's doing."""
    if error is None or isinstance(error, vf.ToolParseError):
        return None
    if isinstance(error, Mapping):  # from a verifiers.v1 Env
        return TasksetError(f"the environment ended with {error.get('error_chain_repr')}")
    if not isinstance(error, BaseException):
        return TasksetError(f"the environment ended with {error!r}")
    causes = [error, error.__cause__] if error.__cause__ else [error]
    kind = SandboxError if any(isinstance(cause, vf.InfraError) for cause in causes) else TasksetError
    return kind(f"the environment ended with {', from '.join(map(explain, causes))}")
