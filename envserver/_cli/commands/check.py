"""`envserver check`."""

import asyncio
from contextlib import AsyncExitStack

from pydantic import Field, PositiveFloat

from envserver._broker.config import Folder, ServeConfig
from envserver._checks.endpoint import Finding, examine
from envserver._checks.logprobs import LogprobCheck
from envserver._cli.commands import Command
from envserver._cli.commands.serverless import ServerlessSettings
from envserver._cli.terminal import table
from envserver._embedded import DEFAULT_MODEL, embedded_model
from envserver._evaluation.saved_run import run_folder
from envserver.workers.errors import ConfigError
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.inference.paths import Needs

_OFFERED = ("inference_url", "model", "inference")


class CheckSettings(ServerlessSettings):
    run: Folder | None = None
    """A folder from `envserver eval --output`, whose sampled tokens are scored again."""
    num_rollouts: int = Field(100, ge=-1)
    """How many of the run's rollouts to score; -1 is all of them."""
    tolerance: PositiveFloat = 0.1
    """The largest mean gap allowed in a branch, between its saved logprobs and the engine's."""


def _run(settings: CheckSettings) -> int:
    findings = asyncio.run(_check(settings))
    print(table(findings))
    is_unfit = any(finding.verdict == "FAIL" for finding in findings)
    print("\nnot fit to train on" if is_unfit else "\nfit to train on")
    return int(is_unfit)


async def _check(settings: CheckSettings) -> list[Finding]:
    url, model, saved = settings.inference_url, settings.model, None
    if settings.run:
        saved = LogprobCheck(run_folder(settings.run), settings.num_rollouts)
        model = model or saved.metadata.model
        if not url and saved.metadata.settings.get("inference_url"):
            raise ConfigError("this run was not made on the embedded model: name its server with --inference-url")
    async with AsyncExitStack() as closing:
        url = url or await closing.enter_async_context(embedded_model(model or DEFAULT_MODEL))
        http = Http()
        closing.push_async_callback(http.close)
        inference = Inference(settings.model_copy(update={"inference_url": url, "model": model}), http)
        closing.callback(inference.replicas.close)
        await inference.connect(needs=Needs(several_turns=True, tools=True))
        findings = await examine(inference)
        if saved and inference.endpoint.token_ids:
            findings.append(await saved.compare(inference, settings.tolerance))
        return findings


COMMAND = Command(
    CheckSettings,
    _run,
    argument="run",
    short={"n": "num_rollouts"},
    withheld=ServeConfig.model_fields.keys() - _OFFERED,
)
