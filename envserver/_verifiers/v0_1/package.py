"""Loads an environment, and keeps `verifiers` from hiding its failures or taking over the process."""

import asyncio
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import datasets
import structlog
import verifiers as vf
from verifiers.utils.async_utils import maybe_call_with_named_args
from verifiers.v1.env import Env as SelfScoringEnv

from envserver.workers.errors import ConfigError, ScoringError
from envserver.workers.inference.calls import AGENT_OPTIONS
from envserver.workers.user_code import Blame, explain

log = structlog.get_logger()


class Package:
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self._name = name
        self._root = _load(name, arguments)
        self._keeper: asyncio.Task[None] | None = None
        members = list(_members(self._root))
        for env in members:
            if scores_itself(env) and env.requires_group_rollouts:
                raise ConfigError(f"{name} is a verifiers.v1 Env with a group stage, which the bridge cannot run")
            env.set_score_rollouts(True)
        self.scores_groups = any(_needs_group(rubric) for env in members for rubric in _rubrics(env.rubric))
        self.sampling: dict[str, Any] = self._root.sampling_args
        given = {key for key, value in self.sampling.items() if value not in (None, {})}
        if unused := sorted(given - {"n", *AGENT_OPTIONS}):
            log.warning("the environment's sampling_args are not used; set these in the request", names=unused)

    def rows(self, split: str | None) -> Sequence[dict[str, Any]]:
        rows = self._root.build_dataset() if split != "eval" else None
        if rows is None and split != "train":
            rows = self._root.build_eval_dataset()
        if rows is None:
            raise ConfigError(f"{self._name} has no {split} data set")
        return rows  # type: ignore[no-any-return]

    def route(self, row: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The environment that plays `row`, and the row as that one expects it."""
        self._keeper = self._keeper or asyncio.create_task(self._tear_down_with_the_loop())
        env = self._root
        while isinstance(env, vf.EnvGroup):
            name, row, _ = env._route_child_input(row)
            env = env.get_env_for_name(name)
        return env, row

    async def _tear_down_with_the_loop(self) -> None:
        """`verifiers` counts on atexit and its own signal handlers, and a worker runs neither."""
        try:
            await asyncio.Event().wait()
        finally:
            for env in dict.fromkeys([self._root, *_members(self._root)]):
                await env._teardown()


def scores_itself(env: Any) -> bool:
    """A `verifiers.v1.Env` sets its reward as part of its rollout."""
    return isinstance(env, SelfScoringEnv)


def has_own_score_rollout(env: Any) -> bool:
    return any(_overrides(rubric, "score_rollout") for rubric in _rubrics(env.rubric))


def _load(name: str, arguments: dict[str, Any]) -> Any:
    logging.getLogger("verifiers").propagate = True
    datasets.disable_progress_bars()
    vf.Rubric._call_individual_reward_func = _call_reward
    vf.Rubric._call_group_reward_func = _call_group_reward
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return vf.load_environment(name, **arguments)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"{name} failed to load: {explain(error.__cause__ or error)}") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


async def _call_reward(self: Any, func: Callable[..., Any], state: Any) -> float:
    """Call a reward function, and raise its exception as a fault. It replaces their method, which scores that 0."""
    with Blame(ScoringError, getattr(func, "__name__", "a reward function")):
        return float(await maybe_call_with_named_args(func, **self.score_objects(state)))


async def _call_group_reward(self: Any, func: Callable[..., Any], states: list[Any]) -> list[float]:
    name = getattr(func, "__name__", "a group reward function")
    with Blame(ScoringError, name):
        scores = [float(score) for score in await maybe_call_with_named_args(func, **self.group_score_objects(states))]
    if len(scores) != len(states):
        raise ScoringError(f"{name} gave {len(scores)} scores for {len(states)} rollouts")
    return scores


def _members(env: Any) -> Iterator[Any]:
    if isinstance(env, vf.EnvGroup):
        for member in env.envs:
            yield from _members(member)
    else:
        yield env


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    if isinstance(rubric, vf.RubricGroup):
        for member in rubric.rubrics:
            yield from _rubrics(member)


def _needs_group(rubric: Any) -> bool:
    return rubric.has_group_rewards or (_overrides(rubric, "score_group") and not _overrides(rubric, "score_rollout"))


def _overrides(rubric: Any, method: str) -> bool:
    return getattr(type(rubric), method) not in (getattr(vf.Rubric, method), getattr(vf.RubricGroup, method))
