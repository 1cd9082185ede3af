"""Tasks in Harbor's format: an instruction, an image, and a test script that writes the reward."""

import asyncio
import glob
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import structlog
from pydantic import Field, PositiveFloat

from envserver import ConfigError, Rollout, Runtime, Sandbox, Task
from envserver.tasksets._containers.commands import CommandFailed, must_run, read_if_there
from envserver.tasksets._containers.taskset import (
    ContainerConfig,
    ContainerTaskset,
    Verdict,
    blaming_the_task,
    end_processes,
)
from envserver.tasksets._containers.watching import run_watched
from envserver.tasksets._harbor.format import (
    Environment,
    Healthcheck,
    Settings,
    Unsupported,
    check_test_script,
    read_instruction,
    read_settings,
)
from envserver.tasksets._harbor.rewards import add_testimony, is_all_or_nothing, read_verdict
from envserver.tasksets._harbor.sources import built_image, checkout, task_folders
from envserver.tasksets._shared.on_demand import OnDemand

log = structlog.get_logger()

_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_VERIFIER_TIMEOUT, _SOLUTION_TIMEOUT = 600.0, 3600.0
# The shell itself checks that they are gone, since the agent may have replaced rm.
_CLEAR = 'rm -rf "$@"; for path; do [[ ! -e $path ]] || exit; done; mkdir -p /logs/verifier'
_LOG = "/logs/verifier/test-stdout.txt"
_TEST = f"""
chmod +x /tests/test.sh && [[ ! -e /logs/verifier/reward.txt && ! -e /logs/verifier/reward.json ]] || exit
/tests/test.sh >{_LOG} 2>&1
tail -c 2000 {_LOG} >{_LOG}.end
true
"""


class HarborTask(Task):
    name: str
    """Its folder, from the data set's. Only a name that was loaded leads to any file."""


class _FreshTask(HarborTask):
    """A task that `validate` grades in a fresh sandbox, whatever the options say."""


@dataclass(frozen=True)
class _Loaded:
    folder: Path
    settings: Settings
    verifier: Sandbox
    """The fresh sandbox, if the task is graded in one."""
    has_test_image: bool
    """Whether that sandbox's image already holds /tests."""
    is_all_or_nothing: bool


class HarborConfig(ContainerConfig):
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
    grading: Literal["fresh", "shared"] | None = None
    """Where the tests run: in a new sandbox that gets only the work, or the agent's own. By default, as tasks say."""
    watch_tests: bool = True
    """In a fresh sandbox, score 0 if pytest stops early, is rigged, or skips or fails what the gold run does not."""
    max_reward: PositiveFloat | None = None
    """Full marks. A higher reward is taken for a forgery. By default 1, or what a task's solution earns if higher."""
    pass_env: list[str] = Field(default_factory=list)
    """The worker's environment variables that tests may ask for as ${NAME}. The agent's code can read them."""


ConfigT = TypeVar("ConfigT", bound=HarborConfig)


class HarborTaskset(ContainerTaskset[HarborTask, ConfigT]):
    @property
    def max_reward(self) -> float | None:
        return self.config.max_reward

    def load_tasks(self) -> Sequence[HarborTask]:
        self._loaded: dict[str, _Loaded] = {}
        tasks = list(islice(self._tasks(self._root()), self.config.limit))
        if not tasks and self.config.limit != 0:
            raise ConfigError(f"{self.config.data} has no supported task named {' or '.join(self.config.tasks)}")
        return OnDemand(len(tasks), tasks.__getitem__, " ".join(self._loaded))

    def variants(self, task: HarborTask) -> Mapping[str, HarborTask]:
        if self._is_fresh(task) or self._why_not_fresh(task.name):
            return {}
        return {"under --taskset.grading fresh": _FreshTask(**dict(task))}

    async def prepare(self, task: HarborTask, runtime: Runtime, state: dict[str, Any]) -> None:
        loaded = self._loaded[task.name]
        await _start(runtime, loaded.settings.environment, loaded.folder / "environment")

    async def apply_gold(self, task: HarborTask, runtime: Runtime) -> None:
        loaded = self._loaded[task.name]
        if not (loaded.folder / "solution" / "solve.sh").is_file():
            raise NotImplementedError
        await runtime.upload(loaded.folder / "solution", "/solution")
        env = {"DEBIAN_FRONTEND": "noninteractive"} | self._resolved(loaded.settings.solution.env)
        script = "chmod +x /solution/solve.sh && /solution/solve.sh >/logs/agent/oracle.txt 2>&1"
        await runtime.run(script, env=env, timeout=task.time_limit or _SOLUTION_TIMEOUT)

    async def grade(self, task: HarborTask, rollout: Rollout, used: Runtime, state: dict[str, Any]) -> Verdict:
        loaded = self._loaded[task.name]
        for hook in loaded.settings.verifier.collect:
            await used.run(hook.command, timeout=hook.timeout_sec * self.config.timeout_multiplier)
        if not self._is_fresh(task):
            if not _matches(task.name, self.config.keep_processes):
                await end_processes(used)
            return await self._run_tests(loaded, used, is_watched=False)
        async with rollout.fresh_sandbox(loaded.verifier) as fresh:
            with blaming_the_task():
                files = None if loaded.has_test_image else loaded.folder / "environment"
                await _start(fresh, loaded.settings.verifier.environment or loaded.settings.environment, files)
            info = await self.carry_over(used, fresh, *_work(loaded.settings))
            verdict = await self._run_tests(loaded, fresh, self.config.watch_tests)
        verdict.info |= info
        return verdict

    async def _run_tests(self, loaded: _Loaded, runtime: Runtime, is_watched: bool) -> Verdict:
        stale = ["/logs/verifier"] if loaded.has_test_image else ["/logs/verifier", "/tests"]
        await must_run(runtime, "removing what the agent left in /tests and /logs/verifier", _CLEAR, stale)
        if not loaded.has_test_image:
            await runtime.upload(loaded.folder / "tests", "/tests")
        env, seen = self._resolved(loaded.settings.verifier.env), None
        seconds = (loaded.settings.verifier.timeout_sec or _VERIFIER_TIMEOUT) * self.config.timeout_multiplier
        if is_watched:
            seen = await run_watched(runtime, "test.sh", _TEST, seconds, env)
        else:
            await must_run(runtime, "test.sh", _TEST, env=env, timeout=seconds)
        verdict = await read_verdict(runtime)
        verdict.info["test_output"] = (await read_if_there(runtime, f"{_LOG}.end", 2000) or b"").decode(
            errors="replace"
        )
        if seen:
            add_testimony(verdict, seen, loaded.is_all_or_nothing)
        return verdict

    def _is_fresh(self, task: HarborTask) -> bool:
        if self._loaded[task.name].settings.verifier.is_separate:
            return self.config.grading != "shared"
        is_asked = self.config.grading == "fresh" or isinstance(task, _FreshTask)
        return is_asked and not self._why_not_fresh(task.name)

    def _why_not_fresh(self, name: str) -> str | None:
        if _matches(name, self.config.keep_processes):
            return "its tests need the agent's processes"
        return "its workdir is /" if self._loaded[name].settings.environment.workdir == "/" else None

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
        sandbox = self._sandbox(settings.environment, folder / "environment")
        verifier, has_test_image = self._verifier(folder, settings, sandbox)
        if not has_test_image:
            check_test_script(folder)
        elif self.config.grading == "shared":
            raise Unsupported(
                f"the task {name} keeps its tests in an image of their own, so it cannot be graded shared"
            )
        is_binary = is_all_or_nothing(folder / "tests" / "test.sh")
        self._loaded[name] = _Loaded(folder, settings, verifier, has_test_image, is_binary)
        if self.config.grading == "fresh" and (reason := self._why_not_fresh(name)):
            log.warning("a task is graded in the agent's sandbox", task=name, reason=reason)
        seconds = settings.agent.timeout_sec
        return HarborTask(
            name=name,
            prompt=prompt,
            info={"name": name},
            sandbox=sandbox,
            time_limit=seconds * self.config.timeout_multiplier if seconds else None,
        )

    def _verifier(self, folder: Path, settings: Settings, agents: Sandbox) -> tuple[Sandbox, bool]:
        """Choose the fresh sandbox as Harbor does, and say whether its image holds the tests."""
        verifier = settings.verifier
        if not verifier.is_separate:
            return agents, False
        asked = verifier.environment or settings.environment
        image = verifier.environment and verifier.environment.docker_image
        has_test_image = bool(image) or (folder / "tests" / "Dockerfile").is_file()
        changes = {
            "docker_image": image if has_test_image else agents.image,
            "network_mode": verifier.network_mode or asked.network_mode,
        }
        return self._sandbox(asked.model_copy(update=changes), folder / "tests"), has_test_image

    def _sandbox(self, asked: Environment, context: Path) -> Sandbox:
        config, scale = self.config, self.config.resource_multiplier
        if not asked.docker_image and not (context / "Dockerfile").is_file():
            raise ConfigError(f"{context.parent} has neither environment.docker_image nor environment/Dockerfile")
        build_timeout = asked.build_timeout_sec * config.timeout_multiplier
        values = {
            "image": asked.docker_image or built_image(context, build_timeout),
            "workdir": asked.workdir,
            "cpus": asked.cpus and asked.cpus * scale,
            "memory": asked.memory_mb and round(asked.memory_mb * scale * 2**20),
            "disk": round(asked.storage_mb * scale * 2**20) if asked.storage_mb and config.limit_storage else None,
            "network": config.network or ("open" if asked.network_mode == "public" else "proxy"),
        }
        return Sandbox.parse(values | {"isolated": True, "usual_capabilities": True}, f"{context.parent}: environment")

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


def _work(settings: Settings) -> tuple[list[str], list[str]]:
    """Return the paths that cross to a fresh sandbox, and the patterns that do not."""
    paths, exclude = ["/logs/artifacts"] + ([] if settings.verifier.is_separate else ["."]), ["/tests"]
    for artifact in settings.artifacts:
        paths += [artifact.source] if artifact.service in (None, "main") else []
        folder = glob.escape(artifact.source.rstrip("/"))
        exclude += [f"{folder}/{depth}{each.removeprefix('./')}" for each in artifact.exclude for depth in ("", "*/")]
    return paths, exclude


async def _start(runtime: Runtime, environment: Environment, files: Path | None) -> None:
    script = "mkdir -p /logs/agent /logs/artifacts /logs/verifier && [[ -w / ]]"
    await must_run(runtime, "making /logs and /tests, which takes an image that runs as root,", script)
    if files and files.is_dir() and not (files / "Dockerfile").exists():
        await runtime.upload(files)
    if environment.healthcheck:
        await _wait_until_healthy(runtime, environment.healthcheck)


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
