"""Hands the rollout to a `verifiers` environment's own loop."""

from envserver._verifiers.environments.taskset import VerifiersTask
from envserver.workers.errors import HarnessError
from envserver.workers.harnesses.base import Harness, HarnessConfig
from envserver.workers.harnesses.episode import Episode


class VerifiersHarness(Harness[HarnessConfig]):
    """The loop of a verifiers environment. The verifiers taskset chooses it by itself."""

    async def run(self, episode: Episode) -> None:
        if not isinstance(episode.task, VerifiersTask):
            raise HarnessError("the verifiers harness runs only the verifiers taskset", retryable=False)
        await episode.rollout.state.run(episode)
