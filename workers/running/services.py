"""What all of a worker's rollouts share."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.authoring.config import SideModel
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import InferenceError
from envserver.workers.inference import chat
from envserver.workers.inference.calls import Generation, ModelCall
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http, HttpFailure
from envserver.workers.inference.replicas import Replica
from envserver.workers.scoring.grader_pool import Graders

if TYPE_CHECKING:
    from envserver.workers.proxy.server import Proxy


class Services:
    def __init__(self, config: RolloutConfig, graders: Graders) -> None:
        self.config = config
        self.graders = graders
        self.http = Http()
        self.inference = Inference(config, self.http)

    @cached_property
    def proxy(self) -> Proxy:
        from envserver.workers.proxy.server import Proxy  # the fast path never pays for it

        return Proxy()

    async def ask(self, side: SideModel, messages: list[Message]) -> Generation:
        """Calls a judge's or a user's model. No session sees the call, so its tokens are never trained."""
        config, endpoint, replicas = self.config, self.inference.endpoint, self.inference.replicas
        is_own = side.inference_url is None
        key = os.environ.get(side.api_key_var or (config.inference.api_key_var if is_own else ""), "").strip()
        if side.api_key_var and not key:
            raise InferenceError(f"{side.api_key_var} is not set on this worker", retryable=False)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limit = "max_tokens" if is_own and endpoint.extended else "max_completion_tokens"
        call = ModelCall(side.model or endpoint.model, messages, Sampling())
        fields = {"model": call.model, "temperature": side.temperature, limit: side.max_tokens}
        body = {name: value for name, value in fields.items() if value is not None} | {"messages": messages}

        async def attempt() -> Generation:
            replica = Replica(side.inference_url) if side.inference_url else await replicas.settled(os.urandom(4).hex())
            url = f"{replica.url.rstrip('/')}/chat/completions"
            try:
                return chat.read(
                    await self.http.send(url, body, headers, config.timeout.model_call), call, token_ids=False
                )
            except HttpFailure as failure:
                if is_own and failure.suggests_outage:
                    replicas.suspect(replica)
                raise

        return await config.retries.model.run(attempt)

    async def close(self) -> None:
        if "proxy" in vars(self):
            await self.proxy.close()
        self.graders.close()
        self.inference.replicas.close()
        await self.http.close()
