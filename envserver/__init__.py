"""Token-exact, scored rollouts for RL trainers.

The names in `__all__` are the whole public API; every submodule is private. They load on first use, so a trainer
that imports `Client` pays for pyzmq and msgspec alone. To add a runtime, subclass `RemoteRuntime`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envserver._adapters.slime import slime_rewards as slime_rewards
    from envserver._adapters.slime import slime_rollout as slime_rollout
    from envserver._adapters.trl import TRLAdapter as TRLAdapter
    from envserver._adapters.verl import VerlAgentLoop as VerlAgentLoop
    from envserver._arrays import to_arrays as to_arrays
    from envserver._recording.trainer import load_rollouts as load_rollouts
    from envserver._recording.trainer import save_rollouts as save_rollouts
    from envserver.protocol.client import AsyncClient as AsyncClient
    from envserver.protocol.client import Client as Client
    from envserver.protocol.errors import AuthenticationError as AuthenticationError
    from envserver.protocol.errors import EnvServerError as EnvServerError
    from envserver.protocol.errors import PauseLapsed as PauseLapsed
    from envserver.protocol.errors import RequestError as RequestError
    from envserver.protocol.errors import ServerUnavailable as ServerUnavailable
    from envserver.protocol.output import Branch as Branch
    from envserver.protocol.output import RolloutOutput as RolloutOutput
    from envserver.workers.authoring.content import Image as Image
    from envserver.workers.authoring.content import Improvise as Improvise
    from envserver.workers.authoring.decorators import group_reward as group_reward
    from envserver.workers.authoring.decorators import metric as metric
    from envserver.workers.authoring.decorators import reward as reward
    from envserver.workers.authoring.decorators import stop as stop
    from envserver.workers.authoring.judge import Judge as Judge
    from envserver.workers.authoring.player import Player as Player
    from envserver.workers.authoring.rollout import Rollout as Rollout
    from envserver.workers.authoring.state import State as State
    from envserver.workers.authoring.taskset import Task as Task
    from envserver.workers.authoring.taskset import Taskset as Taskset
    from envserver.workers.authoring.taskset import TasksetConfig as TasksetConfig
    from envserver.workers.authoring.toolset import Toolset as Toolset
    from envserver.workers.authoring.user import User as User
    from envserver.workers.cache import build_once as build_once
    from envserver.workers.data.config import DataConfig as DataConfig
    from envserver.workers.data.rows import Row as Row
    from envserver.workers.data.tasks import tasks_from_rows as tasks_from_rows
    from envserver.workers.errors import ConfigError as ConfigError
    from envserver.workers.errors import SandboxError as SandboxError
    from envserver.workers.errors import ScoringError as ScoringError
    from envserver.workers.errors import TasksetError as TasksetError
    from envserver.workers.errors import ToolServerError as ToolServerError
    from envserver.workers.harnesses.base import Harness as Harness
    from envserver.workers.harnesses.base import HarnessConfig as HarnessConfig
    from envserver.workers.harnesses.episode import Episode as Episode
    from envserver.workers.plugins import missing_extra as missing_extra
    from envserver.workers.runtimes.base import NoCapacity as NoCapacity
    from envserver.workers.runtimes.base import Runtime as Runtime
    from envserver.workers.runtimes.base import Sandbox as Sandbox
    from envserver.workers.runtimes.base import WriteError as WriteError
    from envserver.workers.runtimes.remote.base import RemoteConfig as RemoteConfig
    from envserver.workers.runtimes.remote.base import RemoteRuntime as RemoteRuntime
    from envserver.workers.runtimes.remote.link import Stream as Stream

_EXPORTS = {
    "_adapters.slime": ("slime_rewards", "slime_rollout"),
    "_adapters.trl": ("TRLAdapter",),
    "_adapters.verl": ("VerlAgentLoop",),
    "_arrays": ("to_arrays",),
    "_recording.trainer": ("load_rollouts", "save_rollouts"),
    "protocol.client": ("AsyncClient", "Client"),
    "protocol.errors": ("AuthenticationError", "EnvServerError", "PauseLapsed", "RequestError", "ServerUnavailable"),
    "protocol.output": ("Branch", "RolloutOutput"),
    "workers.authoring.content": ("Image", "Improvise"),
    "workers.authoring.decorators": ("group_reward", "metric", "reward", "stop"),
    "workers.authoring.judge": ("Judge",),
    "workers.authoring.player": ("Player",),
    "workers.authoring.rollout": ("Rollout",),
    "workers.authoring.state": ("State",),
    "workers.authoring.taskset": ("Task", "Taskset", "TasksetConfig"),
    "workers.authoring.toolset": ("Toolset",),
    "workers.authoring.user": ("User",),
    "workers.cache": ("build_once",),
    "workers.data.config": ("DataConfig",),
    "workers.data.rows": ("Row",),
    "workers.data.tasks": ("tasks_from_rows",),
    "workers.errors": ("ConfigError", "SandboxError", "ScoringError", "TasksetError", "ToolServerError"),
    "workers.harnesses.base": ("Harness", "HarnessConfig"),
    "workers.harnesses.episode": ("Episode",),
    "workers.plugins": ("missing_extra",),
    "workers.runtimes.base": ("NoCapacity", "Runtime", "Sandbox", "WriteError"),
    "workers.runtimes.remote.base": ("RemoteConfig", "RemoteRuntime"),
    "workers.runtimes.remote.link": ("Stream",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'envserver' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"envserver.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
