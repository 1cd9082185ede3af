"""What all of a worker's rollouts share."""

import os
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig, SideModel
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import Earlier, Generation, Model, ModelRequest
from envserver.workers.inference.client import Inference
from envserver.workers.inference.http import Http
from envserver.workers.inference.outside import OutsideModel
from envserver.workers.inference.paths import Needs
from envserver.workers.inference.teachers import Teachers
from envserver.workers.scoring.grader_pool import Graders
from envserver.workers.timing.time_limit import TimeLimit

if TYPE_CHECKING:
    from envserver.workers.proxy.server import Proxy


class _Unavailable(NamedTuple):
    """A `Model` that fails when it is called, which a replay may never need to do."""

    reason: str
    renders: bool = False

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return request

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        raise InferenceError(self.reason, retryable=False)


class Services:
    def __init__(self, config: RolloutConfig, graders: Graders) -> None:
        self.config = config
        self.graders = graders
        self.http = Http()
        self.inference = Inference(config, self.http)
        self.teachers = Teachers(config, self.http)

    async def connect(self, needs: Collection[Needs], known: Endpoint | None = None) -> None:
        """Connect to the policy's servers and the teachers'. `known` is what the pool has learnt of them."""
        inference = self.inference
        await inference.connect(known, Needs(*map(any, zip(*needs, strict=True))))
        inference.endpoint = replace(inference.endpoint, teachers=await self.teachers.connect(inference.endpoint))

    @cached_property
    def proxy(self) -> "Proxy":
        from envserver.workers.proxy.server import Proxy  # the fast path never pays for it

        return Proxy()

    def untrained_request(
        self, side: SideModel, messages: list[Message], session_id: str
    ) -> tuple[Model, ModelRequest]:
        """Make the request of a judge, a simulated user or another untrained agent, and find who answers it."""
        key = os.environ.get(side.api_key_var, "").strip() if side.api_key_var else None
        name, options = side.model or self.inference.endpoint.model, {"temperature": side.temperature}
        sampling = Sampling(max_tokens=side.max_tokens)
        request = ModelRequest(name, messages, sampling, None, options, session_id, trained=False, api_key=key)
        if key == "":
            return _Unavailable(f"{side.api_key_var} is not set on this worker"), request
        return self._model_at(side.inference_url), request

    def _model_at(self, url: str | None) -> Model:
        if url and url.rstrip("/") not in self.config.inference_urls:
            return OutsideModel(url, self.config, self.http)
        if not self.config.inference_url:  # `validate` and `rescore` may run without one
            return _Unavailable("its judge or its user needs a model; give --inference-url")
        return self.inference

    async def close(self) -> None:
        if "proxy" in vars(self):
            await self.proxy.close()
        self.graders.close()
        self.inference.replicas.close()
        self.teachers.close()
        await self.http.close()
