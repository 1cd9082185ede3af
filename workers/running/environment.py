"""One loaded Taskset x Harness x Runtime, checked to work together."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import structlog
from pydantic import ValidationError

from envserver.protocol.catalog import TasksetInfo
from envserver.protocol.output import POLICY
from envserver.workers import plugins
from envserver.workers.authoring.decorators import has_teardown, marked
from envserver.workers.authoring.state import State
from envserver.workers.authoring.taskset import Task, Taskset, TasksetConfig
from envserver.workers.config import Choice, RolloutConfig, TasksetChoice
from envserver.workers.errors import ConfigError, InvalidTask, TasksetError
from envserver.workers.harnesses.base import Harness, HarnessConfig
from envserver.workers.harnesses.default import DefaultHarness
from envserver.workers.inference.paths import Needs
from envserver.workers.options import describe, nearest
from envserver.workers.running.code_digest import code_digest
from envserver.workers.running.own_settings import split_options
from envserver.workers.running.sandboxes import Sandboxes
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from envserver.workers.scoring.rubric import Rubric
from envserver.workers.serializable import to_serializable
from envserver.workers.tools.placement import Hosts
from envserver.workers.user_code import Blame, explain

log = structlog.get_logger()

_SAMPLED_TASKS = 16
"""How many tasks of a lazy sequence start-up looks at."""


class Environment:
    def __init__(self, name: str, choice: TasksetChoice, config: RolloutConfig) -> None:
        self.name = name
        try:
            self._load_taskset(choice, config)
            self._load_harness_and_runtime(choice, config)
            taskset = self.taskset
            self.code = code_digest(filter(None, [type(taskset), type(self.harness), taskset.user, *taskset.toolsets]))
        except ConfigError as error:
            raise ConfigError(f"taskset {name}: {error}") from error
        except (Exception, SystemExit) as error:
            raise ConfigError(f"taskset {name} failed to load: {explain(error)}") from error

    def _load_taskset(self, choice: TasksetChoice, config: RolloutConfig) -> None:
        cls = plugins.find("taskset", choice.name, Taskset)  # type: ignore[type-abstract]
        options_type = plugins.type_argument(cls, TasksetConfig)
        own, given = split_options(choice, options_type, config)
        self.timeout, self.limits, self.floor_reward = own.timeout, own.limits, own.floor_reward
        self.retries, self.concurrency = own.retries, own.concurrency
        options = options_type.parse(given, "taskset")
        self.taskset: Taskset[Any, Any] = cls(options)
        self._harness_name = (choice.harness or config.harness).name or self.taskset.harness
        self._harness_class = plugins.find("harness", self._harness_name, Harness)  # type: ignore[type-abstract]
        self.agents = _agents(self.taskset, self._harness_class)
        self.rubric = Rubric(self.taskset, self.timeout.score, self.agents)
        if not self.rubric.has_rewards:
            raise ConfigError(f"{cls.__name__} has no @reward method")
        self.stops = marked(self.taskset, "stop")
        self.has_setup = cls.setup is not Taskset.setup
        self.has_teardown = has_teardown(cls, Taskset)
        if not self.has_teardown and cls.teardown is not Taskset.teardown:
            log.warning("teardown is not called, since it does not take (self, task, rollout)", taskset=self.name)
        self.has_finalize = cls.finalize is not Taskset.finalize
        _check_state(cls.state)
        self._sandbox = self.taskset.sandbox or Sandbox()
        self._task_type = plugins.type_argument(cls, Task)
        self._load_tasks(self.taskset.load_tasks(), options.limit)

    def _load_tasks(self, loaded: Iterable[Task], limit: int | None) -> None:
        self._tasks = loaded if isinstance(loaded, Sequence) else list(islice(loaded, limit))
        self.size = len(self._tasks) if limit is None else min(limit, len(self._tasks))
        self.left_out: dict[int, str] = getattr(loaded, "left_out", {})
        step = 1 if isinstance(self._tasks, list | tuple) else max(1, self.size // _SAMPLED_TASKS)
        digest = hashlib.sha256(f"{self.size}{getattr(loaded, 'fingerprint', '')}".encode())
        kinds: dict[Sandbox, Sandbox] = {}
        for index in range(0, self.size, step):
            task = self._tasks[index]
            if not isinstance(task, self._task_type):
                raise ConfigError(f"load_tasks gave a {type(task).__name__}, not a {self._task_type.__name__}")
            digest.update(msgspec.msgpack.encode(to_serializable(vars(task))))
            if task.sandbox:
                # Checking a sandbox may pull its image, so of those that differ only in that, one stands for all.
                kind = task.sandbox.model_copy(update={"image": task.sandbox.image and "any"})
                kinds.setdefault(kind, self.sandbox_for(task))
        self._sandboxes = list(kinds.values())
        self._fingerprint = digest.hexdigest()[:16]

    def _load_harness_and_runtime(self, choice: TasksetChoice, config: RolloutConfig) -> None:
        harness, runtime = choice.harness or config.harness, choice.runtime or config.runtime
        cls = self._harness_class
        self.harness: Harness[Any] = cls(plugins.type_argument(cls, HarnessConfig).parse(harness.options, "harness"))
        self.runtimes = RuntimePool(runtime.name or self.taskset.runtime, runtime.options, self.retries.runtime)
        self.sandboxes = Sandboxes(self.runtimes, self.taskset, self.timeout.setup)
        self._shares_one_sandbox = not self._sandboxes and bool(self.taskset.sandbox or cls.uses_runtime)
        for sandbox in [self._sandbox] if self._shares_one_sandbox else self._sandboxes:
            if cls.uses_proxy and self.runtimes.config.resolve(sandbox).network == "none":
                raise ConfigError(
                    f"the {self._harness_name} harness cannot reach the model with network 'none'; use 'proxy'"
                )
            self.runtimes.check(sandbox)
        self.hosts = self._place_tools_and_user(runtime.model_copy(update={"name": self.runtimes.name}))

    def _place_tools_and_user(self, runtime: Choice) -> Hosts | None:
        taskset, harness = self.taskset, self.harness
        has_tools = bool(taskset.toolsets or taskset.config.tools or harness.toolsets)
        has_user = bool(taskset.user or taskset.config.user.url)
        if has_tools and harness.tool_access == "none":
            raise ConfigError(
                f"it has tools, and the {self._harness_name} harness cannot call any; try --harness default"
            )
        if has_user and not harness.supports_user:
            raise ConfigError(
                f"it has a user, and the {self._harness_name} harness cannot talk to one; try --harness default"
            )
        if not has_user and taskset.config.user.model_fields_set:
            raise ConfigError("it has no user, so --taskset.user sets nothing")
        if not has_tools and not has_user:
            return None
        if has_tools and harness.tool_access == "mcp":
            import envserver.workers.tools.mcp_route  # noqa: F401  (a second's import, kept off the running loop)
        return Hosts(taskset, harness.toolsets, harness.config, runtime, self.retries.runtime)

    @cached_property
    def needs(self) -> Needs:
        """What its rollouts may ask of the model. Of a harness's own loop, nothing is known."""
        is_own_loop = type(self.harness).run is not DefaultHarness.run
        has_tools = bool(self.taskset.toolsets or self.taskset.config.tools or self.harness.toolsets)
        return Needs((is_own_loop or bool(self.hosts)) and self.limits.max_turns != 1, is_own_loop or has_tools)

    @property
    def needs_setup(self) -> bool:
        return bool(self.has_setup or self.has_teardown or self.hosts or self.harness.uses_runtime)

    @property
    def info(self) -> TasksetInfo:
        groups = self.rubric.scores_groups
        needs = () if self.agents == (POLICY,) else ("agents",)
        return TasksetInfo(
            self.size,
            groups,
            self._harness_name,
            self.runtimes.name,
            self._fingerprint,
            self.code,
            needs,
            (*self.left_out,),
        )

    async def start(self) -> None:
        await self.harness.prepare()
        if self._shares_one_sandbox or self._sandboxes:
            await self.runtimes.start(next(iter(self._sandboxes), self._sandbox))
        if self.hosts:
            await self.hosts.start()

    async def close(self) -> None:
        if self.hosts:
            await self.hosts.close()
        await self.sandboxes.close()

    def sandbox_for(self, task: Task, asked: Sandbox | None = None) -> Sandbox:
        """Return a task's sandbox. Any task may ask for other limits, but none can waive its taskset's isolation."""
        sandbox = asked or task.sandbox or self._sandbox
        needs_isolation = self._sandbox.isolated or (task.sandbox and task.sandbox.isolated)
        return sandbox.model_copy(update={"isolated": True}) if needs_isolation and not sandbox.isolated else sandbox

    def time_limit(self, task: Task) -> float:
        """Return the policy's seconds for a task. The operator's limit caps a task's own, but the default does not."""
        if task.time_limit and "rollout" in self.timeout.model_fields_set:
            return min(task.time_limit, self.timeout.rollout)
        return task.time_limit or self.timeout.rollout

    def check_columns(self, names: list[str]) -> None:
        if state := self.taskset.state:
            known = state.model_fields.keys() | state.model_computed_fields.keys()
            for name in set(names) - known:
                raise InvalidTask(f"{state.__name__} has no column {name!r}; {nearest(name, known)}", retryable=False)

    def task(self, example_id: int, inline: dict[str, Any] | None) -> Task:
        if inline is None:
            if example_id in self.left_out:
                raise TasksetError(f"this task is left out: {self.left_out[example_id]}", retryable=False)
            with Blame(TasksetError, f"loading task {example_id}"):
                return self._tasks[example_id]
        with Blame(InvalidTask, "checking the task"):
            try:
                return self._task_type.model_validate(inline)
            except ValidationError as error:
                raise InvalidTask(describe(error), retryable=False) from None


def _agents(taskset: Taskset[Any, Any], harness: type) -> tuple[str, ...]:
    """Return the trained agents. An `agents` that cannot mean those is left alone, as the taskset's own."""
    names: Any = taskset.agents
    if not (isinstance(names, tuple | list) and names and all(isinstance(name, str) and name for name in names)):
        log.warning("`agents` is not a tuple of names, so the taskset has one agent", taskset=type(taskset).__name__)
        return (POLICY,)
    if len(names) > 1 and harness.__module__.startswith("envserver.workers.harnesses."):
        log.warning("`agents` is ignored, since a built-in harness plays one agent", taskset=type(taskset).__name__)
        return (POLICY,)
    if len(set(names)) < len(names):
        raise ConfigError(f"two of its agents have the same name: {', '.join(names)}")
    return tuple(names)


def _check_state(state: type[State] | None) -> None:
    if state is None:
        return
    if not (isinstance(state, type) and issubclass(state, State)):
        raise ConfigError("`state` must be a State class, as in `state = MyState`")
    try:
        state()
    except ValidationError as error:
        raise ConfigError(f"every field of {state.__name__} needs a valid default ({describe(error)})") from None
