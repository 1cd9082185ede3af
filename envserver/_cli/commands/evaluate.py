"""`envserver eval`."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, aclosing

import msgspec
import structlog
import uvloop

from envserver._cli.commands import Command
from envserver._cli.commands.eval_settings import EMBEDDED_MAX_TOKENS, WITHHELD, EvalSettings, why_unused
from envserver._cli.progress import progress
from envserver._cli.terminal import clipped, table
from envserver._evaluation.plan import Batch, choose_examples, remaining
from envserver._evaluation.recorder import Recorder, now
from envserver._evaluation.saved_run import Metadata
from envserver._evaluation.summary import Row, Tally, summary_table
from envserver.protocol.client import AsyncClient
from envserver.protocol.messages import ServerInfo
from envserver.protocol.output import Message, RolloutOutput
from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest

log = structlog.get_logger()


class _Evaluation:
    def __init__(self, settings: EvalSettings, client: AsyncClient, info: ServerInfo, recorder: Recorder | None):
        self._settings, self._client, self._info, self._recorder = settings, client, info, recorder
        self._name = _taskset_name(settings, info)
        self._model = settings.model or info.endpoint.model
        taskset = info.tasksets[self._name]
        self._n = settings.rollouts or (2 if taskset.scores_groups else 1)
        if taskset.scores_groups and self._n < 2:
            raise ConfigError(f"{self._name} scores a task's rollouts against each other, so -r must be at least 2")
        self._group_size = self._n if taskset.scores_groups else 1
        self._examples = choose_examples(taskset.size, settings.num_tasks, settings.seed if settings.shuffle else None)
        self._total = len(self._examples) * self._n
        self._tally = Tally()
        self._sample: RolloutOutput | None = None

    async def run(self) -> int:
        done: list[Row] = []
        if self._recorder:  # a long file takes a while to read, and the broker shares this loop
            done = await asyncio.to_thread(self._recorder.begin, self._metadata(), self._group_size)
        for row in done:
            self._tally.add(row)
        log.info("evaluating", taskset=self._name, tasks=len(self._examples), done=len(done), total=self._total)
        with progress(self._tally, self._total) as report:
            try:
                async with asyncio.TaskGroup() as batches:
                    for batch in remaining(self._examples, self._n, done):
                        batches.create_task(self._collect(batch, report))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return self._conclude()

    def _metadata(self) -> Metadata:
        return Metadata(
            started=now(),
            taskset=self._name,
            model=self._model,
            expected_rollouts=self._total,
            settings=self._settings.to_record(),
            server=self._info,
        )

    async def _collect(self, batch: Batch, report: Callable[[], None]) -> None:
        outputs = self._client.rollouts(
            batch.examples,
            n=batch.n,
            taskset=self._name,
            model=self._settings.model if self._settings.server else None,
            sampling=batch.sampling(self._settings.sampling_values),
            state_columns=self._settings.state_columns,
            priority=self._settings.priority,
        )
        async with aclosing(outputs):
            async for output in outputs:
                if self._recorder:
                    self._recorder.write(batch.adopt(output))
                self._tally.add(msgspec.convert(output, Row, from_attributes=True))
                if self._sample is None and output.reward is not None:
                    self._sample = output
                report()

    def _conclude(self) -> int:
        summary = self._tally.summary(self._settings.pass_reward)
        if self._recorder:
            self._recorder.finish(summary)
        if self._sample:
            print(_sample_table(self._sample), end="\n\n")
        print(summary_table(summary, self._name, self._model), flush=True)
        if summary.rollouts and not summary.scored:
            raise ConfigError(f"none of the {summary.rollouts} rollouts could be scored")
        return 0


def _taskset_name(settings: EvalSettings, info: ServerInfo) -> str:
    name = settings.taskset.name if settings.server and settings.taskset else None
    if name is None and len(info.tasksets) == 1:
        return next(iter(info.tasksets))
    if name is None or name not in info.tasksets:
        problem = f"has no taskset {name!r}" if name else "has several tasksets"
        raise ConfigError(f"{settings.server} {problem}; {nearest(name or '', info.tasksets)}")
    return name


def _sample_table(output: RolloutOutput) -> str:
    def last(messages: list[Message], role: str) -> object:
        return next((message.get("content") for message in reversed(messages) if message.get("role") == role), None)

    rows = [
        ("one rollout", f"of task {output.example_id}, with reward {output.reward:.3f}"),
        ("prompt", last(output.prompt, "user")),
        ("reply", last(output.completion, "assistant")),
        ("answer", output.answer),
        *((f"state {name}", value) for name, value in output.state.items()),
    ]
    return table([(name, clipped(str(value))) for name, value in rows if value is not None])


async def _start_server(settings: EvalSettings, stack: AsyncExitStack) -> str:
    from envserver._server.server import Server  # not needed with --server

    config = settings.serve_config()
    if settings.uses_embedded_model and settings.sampling.max_tokens is None:
        log.info(f"the embedded model's replies are cut at {EMBEDDED_MAX_TOKENS} tokens; see --sampling.max-tokens")
    return (await stack.enter_async_context(Server(config))).address


async def _evaluate(settings: EvalSettings, recorder: Recorder | None) -> int:
    if this := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    async with AsyncExitStack() as stack:
        address = settings.server or await _start_server(settings, stack)
        client = await stack.enter_async_context(AsyncClient(address, key=settings.key))
        return await _Evaluation(settings, client, await client.info(), recorder).run()


def _run(settings: EvalSettings) -> int:
    with ExitStack() as closing:
        folder = settings.output
        recorder = Recorder(folder, settings.resume, settings.to_record(), closing) if folder else None
        try:
            return uvloop.run(_evaluate(settings, recorder))
        except asyncio.CancelledError:
            return 128 + signal.SIGTERM


COMMAND = Command(
    EvalSettings,
    _run,
    argument="taskset",
    short={"n": "num_tasks", "r": "rollouts", "s": "shuffle", "C": "state_columns", "o": "output"},
    withheld=WITHHELD,
    why_unused=why_unused,
)
