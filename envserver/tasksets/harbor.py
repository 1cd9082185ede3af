"""Tasks in Harbor's format: an instruction, an image, and a test script that writes the reward."""

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

import structlog
from pydantic import Field, PositiveFloat

from envserver import ConfigError, Player, Rollout, Runtime, Sandbox, Task, TasksetConfig
from envserver.tasksets._harbor.format import (
    Healthcheck,
    Settings,
    Unsupported,
    check_test_script,
    read_instruction,
    read_settings,
)
from envserver.tasksets._harbor.sources import built_image, checkout, task_folders
from envserver.tasksets._shared.containers import CommandFailed, ContainerTaskset, must_run, read_if_there
from envserver.tasksets._shared.on_demand import OnDemand

log = structlog.get_logger()

_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_VERIFIER_TIMEOUT = 600.0
_LARGEST_REWARD_FILE = 2**16
# The shell itself checks that they are gone, since the agent may have replaced rm.
_CLEAR = "rm -rf /tests /logs/verifier; [[ ! -e /tests && ! -e /logs/verifier ]] && mkdir -p /logs/verifier"
_NO_REWARD_YET = "[[ ! -e /logs/verifier/reward.txt && ! -e /logs/verifier/reward.json ]]"


class HarborTask(Task):
    name: str
    """Its folder, from the data set's. Only a name that was loaded leads to any file."""


class HarborConfig(TasksetConfig):
    data: str = Field(min_length=1)
    """A task's folder, a folder with tasks at any depth, or the URL of a Git repository of them."""
    revision: str | None = None
    """The Git repository's branch, tag or commit."""
    tasks: list[str] = Field(["*"], min_length=1)
    """The tasks to load, by folder name or pattern."""
    skip_unsupported: bool = False
    """Leave out, with a warning, the tasks that use what is not supported."""
    timeout_multiplier: PositiveFloat = 1
    """Scales each task's time for the agent, the tests and the build."""
    resource_multiplier: PositiveFloat = 1
    """Scales each task's cores, memory and storage."""
    limit_storage: bool = False
    """Ask the runtime for each task's storage. Docker can limit it on few storage drivers."""
    network: Literal["proxy", "open"] | None = None
    """Every task's network, in place of its own setting."""
    keep_processes: list[str] = Field(default_factory=list)
    """Tasks, by name or pattern, whose tests need the agent's servers alive. Those can then tamper with the reward."""
    pass_env: list[str] = Field(default_factory=list)
    """The worker's environment variables that tests may ask for as ${NAME}. The agent's code can read them."""


ConfigT = TypeVar("ConfigT", bound=HarborConfig)


class HarborTaskset(ContainerTaskset[HarborTask, ConfigT]):
    def load_tasks(self) -> Sequence[HarborTask]:
        self._loaded: dict[str, tuple[Path, Settings]] = {}
        tasks = list(islice(self._tasks(self._root()), self.config.limit))
        if not tasks and self.config.limit != 0:
            raise ConfigError(f"{self.config.data} has no supported task named {' or '.join(self.config.tasks)}")
        return OnDemand(len(tasks), tasks.__getitem__, " ".join(self._loaded))

    async def setup(self, task: HarborTask, rollout: Rollout) -> None:
        runtime, (folder, settings) = await rollout.runtime(), self._loaded[task.name]
        script = "mkdir -p /logs/agent /logs/artifacts /logs/verifier && [[ -w / ]]"
        await must_run(runtime, "making /logs and /tests, which takes an image that runs as root,", script)
        if (folder / "environment").is_dir() and not (folder / "environment" / "Dockerfile").exists():
            await runtime.upload(folder / "environment")
        if settings.environment.healthcheck:
            await _wait_until_healthy(runtime, settings.environment.healthcheck)

    async def solve(self, task: HarborTask, player: Player) -> None:
        runtime, (folder, settings) = await player.rollout.runtime(), self._loaded[task.name]
        if not (folder / "solution" / "solve.sh").is_file():
            raise NotImplementedError
        await runtime.upload(folder / "solution", "/solution")
        env = {"DEBIAN_FRONTEND": "noninteractive"} | self._resolved(settings.solution.env)
        script = "chmod +x /solution/solve.sh && /solution/solve.sh >/logs/agent/oracle.txt 2>&1"
        await runtime.run(script, env=env, timeout=task.time_limit)

    def keeps_processes(self, task: HarborTask) -> bool:
        return _matches(task.name, self.config.keep_processes)

    async def grade(self, task: HarborTask, rollout: Rollout) -> float:
        runtime, (folder, settings) = await rollout.runtime(), self._loaded[task.name]
        await must_run(runtime, "removing what the agent left in /tests and /logs/verifier", _CLEAR)
        await runtime.upload(folder / "tests", "/tests")
        script = f"chmod +x /tests/test.sh && {_NO_REWARD_YET} && {{ /tests/test.sh; true; }} 2>&1"
        seconds = (settings.verifier.timeout_sec or _VERIFIER_TIMEOUT) * self.config.timeout_multiplier
        said = await must_run(runtime, "test.sh", script, env=self._resolved(settings.verifier.env), timeout=seconds)
        rollout.info["test_output"] = said[-2000:]
        rollout.info["rewards"] = rewards = await _read_rewards(runtime)
        return rewards["reward"] if "reward" in rewards else fmean(rewards.values())

    def _root(self) -> Path:
        data, revision = self.config.data, self.config.revision
        if "://" in data or data.startswith("git@"):
            return checkout(data, revision)
        root = Path(data).expanduser().resolve()
        if not root.is_dir():
            raise ConfigError(f"--taskset.data: there is no folder at {root}")
        if revision:
            raise ConfigError(f"--taskset.revision is for a Git URL, and {root} is a folder")
        return root

    def _tasks(self, root: Path) -> Iterator[HarborTask]:
        for folder in task_folders(root):
            name = folder.name if folder == root else str(folder.relative_to(root))
            if _matches(name, self.config.tasks):
                try:
                    yield self._task(name, folder)
                except Unsupported as error:
                    if not self.config.skip_unsupported:
                        raise ConfigError(f"{error}; --taskset.skip-unsupported leaves such tasks out") from None
                    log.warning("task left out", reason=str(error))

    def _task(self, name: str, folder: Path) -> HarborTask:
        settings, prompt = read_settings(folder), read_instruction(folder)
        self._resolved(settings.verifier.env)  # so that a missing variable is reported at start-up
        check_test_script(folder)
        self._loaded[name] = folder, settings
        seconds = settings.agent.timeout_sec
        return HarborTask(
            name=name,
            prompt=prompt,
            info={"name": name},
            sandbox=self._sandbox(folder, settings),
            time_limit=seconds * self.config.timeout_multiplier if seconds else None,
        )

    def _sandbox(self, folder: Path, settings: Settings) -> Sandbox:
        config, asked, scale = self.config, settings.environment, self.config.resource_multiplier
        if not asked.docker_image and not (folder / "environment" / "Dockerfile").is_file():
            raise ConfigError(f"{folder} has neither environment.docker_image nor environment/Dockerfile")
        build_timeout = asked.build_timeout_sec * config.timeout_multiplier
        values = {
            "image": asked.docker_image or built_image(folder / "environment", build_timeout),
            "workdir": asked.workdir,
            "cpus": asked.cpus and asked.cpus * scale,
            "memory": asked.memory_mb and round(asked.memory_mb * scale * 2**20),
            "disk": round(asked.storage_mb * scale * 2**20) if asked.storage_mb and config.limit_storage else None,
            "network": config.network or ("open" if asked.network_mode == "public" else "proxy"),
        }
        return Sandbox.parse(values | {"isolated": True}, f"{folder}: environment")

    def _resolved(self, env: Mapping[str, str]) -> dict[str, str]:
        resolved = dict(env)
        for key, value in env.items():
            if asked := _VARIABLE.fullmatch(value):
                found = os.environ.get(asked[1], asked[2]) if asked[1] in self.config.pass_env else asked[2]
                if found is None:
                    raise Unsupported(f"a task asks for ${{{asked[1]}}}: set it, and name it in --taskset.pass-env")
                resolved[key] = found
        return resolved


class Harbor(HarborTaskset[HarborConfig]):
    """Any Harbor task folder or data set: an agent works in a container, and the task's test script scores it."""


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(one, pattern) for pattern in patterns for one in (name, name.rpartition("/")[2]))


async def _wait_until_healthy(runtime: Runtime, check: Healthcheck) -> None:
    started, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        is_starting = time.monotonic() < started
        if (await runtime.run(check.command, timeout=check.timeout_sec)).exit_code == 0:
            return
        failures += not is_starting
        if failures >= max(1, check.retries):
            raise CommandFailed(f"the health check failed {failures} times: {check.command}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


async def _read_rewards(runtime: Runtime) -> dict[str, float]:
    named = await read_if_there(runtime, "/logs/verifier/reward.json", _LARGEST_REWARD_FILE)
    single = None if named else await read_if_there(runtime, "/logs/verifier/reward.txt", _LARGEST_REWARD_FILE)
    try:
        given = json.loads(named) if named else {"reward": single or b""}
        rewards = {name: float(value) for name, value in given.items()}
        if rewards and math.isfinite(sum(rewards.values())):
            return rewards
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    raise CommandFailed(f"test.sh wrote {(named or single or b'')[:100]!r}, which is not a reward")
