"""A judge's or a simulated user's model on a server that the trainer does not update."""

from envserver.workers.config import RolloutConfig
from envserver.workers.inference.calls import Attempt, Earlier, Generation, ModelRequest
from envserver.workers.inference.chat import UntrainedRoute
from envserver.workers.inference.http import Http, bearer
from envserver.workers.inference.versions import Labels
from envserver.workers.timing.time_limit import TimeLimit


class OutsideModel:
    """A `Model` for untrained requests to one URL. It has no pauses to obey, and is never sent the server's key."""

    renders = False

    def __init__(self, url: str, config: RolloutConfig, http: Http) -> None:
        self._route = UntrainedRoute(extended=False)
        self._base_url = url.rstrip("/")
        self._config = config
        self._http = http

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return request

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        attempt = Attempt(request, 0, Labels())
        url, body = self._route.url(self._base_url, attempt), self._route.body(attempt, request.sampling.max_tokens)

        async def send() -> Generation:
            response = await self._http.send(url, body, bearer(request.api_key), self._config.timeout.model_call)
            return await self._route.read(response, attempt)

        return await self._config.retries.model.run(send)
