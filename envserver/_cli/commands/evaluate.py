"""`envserver eval`."""

import asyncio
import signal
from contextlib import AsyncExitStack, ExitStack

import structlog
import uvloop

from envserver._cli.commands import Command
from envserver._cli.commands.eval_settings import EMBEDDED_MAX_TOKENS, WITHHELD, EvalSettings, why_unused
from envserver._cli.eval_tables import sample_table, summary_table
from envserver._cli.progress import progress
from envserver._evaluation.output_folder import OutputFolder
from envserver._evaluation.plan import Plan, choose_examples
from envserver._evaluation.run import Evaluation
from envserver._evaluation.saved_run import METADATA, read_metadata
from envserver.protocol.client import AsyncClient
from envserver.protocol.messages import ServerInfo
from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest

log = structlog.get_logger()


def _plan(settings: EvalSettings, info: ServerInfo) -> Plan:
    name = _taskset_name(settings, info)
    taskset = info.tasksets[name]
    n = settings.rollouts or (2 if taskset.scores_groups else 1)
    if taskset.scores_groups and n < 2:
        raise ConfigError(f"{name} scores a task's rollouts against each other, so -r must be at least 2")
    return Plan(
        taskset=name,
        examples=choose_examples(
            taskset.size, settings.num_tasks, settings.seed if settings.shuffle else None, taskset.left_out
        ),
        n=n,
        model=settings.model,
        sends_model=bool(settings.server),
        sampling=settings.sampling_values,
        state_columns=settings.state_columns,
        priority=settings.priority,
    )


def _taskset_name(settings: EvalSettings, info: ServerInfo) -> str:
    name = settings.taskset.name if settings.server and settings.taskset else None
    if name is None and len(info.tasksets) == 1:
        return next(iter(info.tasksets))
    if name is None or name not in info.tasksets:
        problem = f"has no taskset {name!r}" if name else "has several tasksets"
        raise ConfigError(f"{settings.server} {problem}; {nearest(name or '', info.tasksets)}")
    return name


async def _start_server(settings: EvalSettings, stack: AsyncExitStack) -> str:
    from envserver._server.server import Server  # not needed with --server

    config = settings.serve_config()
    if settings.uses_embedded_model and settings.sampling.max_tokens is None:
        log.info(f"the embedded model's replies are cut at {EMBEDDED_MAX_TOKENS} tokens; see --sampling.max-tokens")
    return (await stack.enter_async_context(Server(config, is_for_training=False))).address


async def _evaluate(settings: EvalSettings, output_folder: OutputFolder | None) -> int:
    if this := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    async with AsyncExitStack() as stack:
        address = settings.server or await _start_server(settings, stack)
        client = await stack.enter_async_context(AsyncClient(address, key=settings.key))
        await _evaluate_on(client, settings, output_folder)
        return 0


async def _evaluate_on(client: AsyncClient, settings: EvalSettings, output_folder: OutputFolder | None) -> None:
    info = await client.info()
    plan = _plan(settings, info)
    evaluation = Evaluation(plan, client, info, output_folder)
    await evaluation.begin(settings.to_record())
    log.info(
        "evaluating", taskset=plan.taskset, tasks=len(plan.examples), done=evaluation.tally.rollouts, total=plan.total
    )
    with progress(evaluation.tally, plan.total) as report:
        await evaluation.collect(report)
    summary = evaluation.finish(settings.pass_reward)
    if evaluation.sample:
        print(sample_table(evaluation.sample), end="\n\n")
    print(summary_table(summary, plan.taskset, evaluation.model), flush=True)
    if summary.rollouts and not summary.scored:
        raise ConfigError(f"none of the {summary.rollouts} rollouts could be scored")


def _with_saved_client(settings: EvalSettings) -> EvalSettings:
    """Finish a run with the chat client if it began with it, as runs did while that was the default."""
    folder, inference = settings.output, settings.inference
    is_resumed = settings.resume and folder and (folder / METADATA).is_file()
    if not folder or not is_resumed or "client" in inference.model_fields_set:
        return settings
    match read_metadata(folder).settings:
        case {"inference": {"client": "chat"}}:
            return settings.model_copy(update={"inference": inference.model_copy(update={"client": "chat"})})
    return settings


def _run(settings: EvalSettings) -> int:
    settings = _with_saved_client(settings)
    with ExitStack() as closing:
        folder, defaults = settings.output, EvalSettings.parse({}).to_record()
        output_folder = (
            OutputFolder(folder, settings.resume, settings.to_record(), defaults, closing) if folder else None
        )
        try:
            return uvloop.run(_evaluate(settings, output_folder))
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
