"""What all of a worker's rollouts share."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig, SideModel
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import Model, ModelRequest
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.inference.outside import OutsideModel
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
    def proxy(self) -> "Proxy":
        from envserver.workers.proxy.server import Proxy  # the fast path never pays for it

        return Proxy()

    def untrained_request(
        self, side: SideModel, messages: list[Message], session_id: str
    ) -> tuple[Model, ModelRequest]:
        """Make the request of a judge, a simulated user or another untrained agent, and find who answers it."""
        key = os.environ.get(side.api_key_var, "").strip() if side.api_key_var else None
        if key == "":
            raise InferenceError(f"{side.api_key_var} is not set on this worker", retryable=False)
        name, options = side.model or self.inference.endpoint.model, {"temperature": side.temperature}
        sampling = Sampling(max_tokens=side.max_tokens)
        request = ModelRequest(name, messages, sampling, None, options, session_id, trained=False, api_key=key)
        return self._model_at(side.inference_url), request

    def _model_at(self, url: str | None) -> Model:
        if url and url.rstrip("/") not in self.config.inference_urls:
            return OutsideModel(url, self.config, self.http)
        if not self.config.inference_url:  # only `validate` runs without one
            raise InferenceError("its judge or its user needs a model; give --inference-url", retryable=False)
        return self.inference

    async def close(self) -> None:
        if "proxy" in vars(self):
            await self.proxy.close()
        self.graders.close()
        self.inference.replicas.close()
        await self.http.close()
