"""The one path from a worker to its inference servers. Its calls outlast faults, outages and weight updates."""

import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.policy import staleness_message
from envserver.protocol.request import Sampling
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import HostError, InferenceError, StaleRollout
from envserver.workers.inference.calls import (
    Aborted,
    AbortedMidway,
    Attempt,
    Begun,
    ContextOverflow,
    Earlier,
    Generation,
    Model,
    ModelRequest,
    Route,
)
from envserver.workers.inference.chat import ChatRoute, UntrainedRoute
from envserver.workers.inference.counting import Counter
from envserver.workers.inference.discovery import Prober
from envserver.workers.inference.gate import PolicyGate, PolicyGates
from envserver.workers.inference.http import Http, HttpFailure, bearer
from envserver.workers.inference.pace import Pace, size_of
from envserver.workers.inference.paths import Needs, Paths
from envserver.workers.inference.replicas import Replica, Replicas
from envserver.workers.inference.stalls import StallFinder
from envserver.workers.inference.versions import AdapterLabels, for_version
from envserver.workers.timing.time_limit import TimeLimit

_FREE_MOVES = 2
"""How many times a failed call goes straight to another replica, before `retries.model` applies."""


@dataclass(slots=True)
class _Call:
    """What one call keeps between its tries."""

    request: ModelRequest
    limit: TimeLimit
    gate: PolicyGate
    tried: set[Replica] = field(default_factory=set)
    """The replicas on which it has failed."""
    waiting_since: float | None = None
    """While its limit is stopped, between tries."""
    begun: Begun | None = None

    def start_waiting(self) -> None:
        self.waiting_since = self.waiting_since or self.limit.stop()

    def end_waiting(self) -> None:
        if self.waiting_since:
            self.limit.restart(self.waiting_since)
            self.waiting_since = None


class Inference:
    """A worker's `Model`: the policy's inference servers, which judges and simulated users may share."""

    endpoint: Endpoint
    renders = False

    def __init__(self, config: RolloutConfig, http: Http) -> None:
        self._config = config
        self._http = http
        self._headers = bearer(os.environ.get(config.inference.api_key_var, "").strip())
        self._prober = Prober(config, http, self._headers)
        self._timeout = config.timeout.model_call
        self._pace = Pace()
        self.gates = PolicyGates()
        self.replicas = Replicas(config.inference_urls, self._is_up, config.inference.outage_wait)

    @property
    def greeting_ids(self) -> bytes:
        """How the engine rendered `GREETING`, if `find` was the first to ask it."""
        return self._prober.greeting_ids

    async def find(self, known: Endpoint | None = None) -> Endpoint:
        """Learn what the servers are. `known` is what the pool has learnt, so a worker can start in an outage."""
        self.endpoint = await (self._prober.confirm(known) if known else self._prober.discover())
        return self.endpoint

    async def connect(self, known: Endpoint | None = None, needs: Needs = Needs()) -> None:  # noqa: B008
        """Find the servers, and get ready for rollouts with these needs."""
        self._paths = Paths(self._config, self._prober, await self.find(known))
        await self._paths.start(needs, is_first=known is None)
        self.endpoint = endpoint = self._paths.endpoint
        self.renders = endpoint.token_in == "always" or endpoint.ids_need_token_in
        self._chat, self._untrained_route = ChatRoute(endpoint), UntrainedRoute(endpoint.extended)
        self._counter = Counter(self._http, self._headers, endpoint, self.replicas)
        if len(self.replicas.all) > 1:
            wait = self._config.inference.health_wait
            self.replicas.watch_each(StallFinder(self.replicas, self._pace, wait, self._is_up, self._is_sampling).watch)

    def model_for(self, sampling: Sampling, *, several_turns: bool) -> Model:
        """Return what answers one rollout's trained agents: token-in is worth its cost only to some."""
        gains = (several_turns and self._paths.token_in) or sampling.top_logprobs or sampling.sampling_mask
        return _TokenInWherePossible(self) if gains and not self.renders else self

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return await self.prepare_for(request, earlier, token_in=self.renders)

    async def prepare_for(self, request: ModelRequest, earlier: Earlier | None, *, token_in: bool) -> ModelRequest:
        if not request.trained:
            return request
        if token_in and (rendered := await self._paths.render(request, earlier)):
            return rendered
        return await self._counter.prepare(request) if request.needs_count else request

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        if self.renders and not request.is_rendered:
            request = await self.prepare(request)
        call = _Call(request, limit, self.gates.of(request.model))
        try:
            return await self._config.retries.model.run(lambda: self._try(call))
        finally:
            call.end_waiting()

    async def post(self, path: str, body: dict[str, Any]) -> bytes:
        """Send any request once, to a replica with few calls open. `path` is from the server's root, above /v1."""
        replica = self.replicas.choose(session_id := os.urandom(8).hex())
        return await self._send_to(replica, replica.root + path, body, self._headers, session_id)

    async def _try(self, call: _Call) -> Generation:
        """Make one try. An abort that a weight update explains, or that brought tokens, uses up no retry."""
        while True:
            replica = await self._wait_for_replica(call)
            policy, began = call.gate.policy, time.monotonic()
            try:
                generation = await self._attempt(call, replica)
            except Exception as error:
                is_aborted = isinstance(error, Aborted)
                may_move = not is_aborted and self._blame_replica(call, replica, error)
                if is_aborted or may_move or getattr(error, "retryable", False):  # a refusal is the caller's time
                    call.limit.excuse(began, time.monotonic())
                    call.start_waiting()
                if isinstance(error, AbortedMidway):
                    call.begun = error.begun
                elif not may_move and (not is_aborted or call.gate.policy is policy):
                    raise
            else:
                self._charge(call, replica, generation, began)
                return generation

    def _blame_replica(self, call: _Call, replica: Replica, error: Exception) -> bool:
        """Note a failure that may be the replica's own. Return whether the call should go to another at once."""
        is_outage = isinstance(error, HttpFailure) and error.suggests_outage
        if isinstance(error, InferenceError) and error.retryable:
            self.replicas.record_failure(replica)
        elif not is_outage:
            return False
        call.tried.add(replica)
        if not is_outage or len(call.tried) > _FREE_MOVES:
            return False
        return self.replicas.choose(call.request.session_id, call.tried) not in call.tried

    def _charge(self, call: _Call, replica: Replica, generation: Generation, began: float) -> None:
        """Give the caller back the time that the engine took beyond its usual pace."""
        ended, size = time.monotonic(), size_of(generation.usage)
        self.replicas.record_answer(replica, (ended - began) / size, ended)
        if generation.usage.completion_tokens:  # otherwise the endpoint does not say what it sampled
            call.limit.excuse(began + self._pace.charge(size, ended - began), ended)
            self._pace.learn(size, began, ended)

    async def _wait_for_replica(self, call: _Call) -> Replica:
        """Wait out any pause or outage. When this returns, the gate is open."""
        request = call.request
        replica = self.replicas.choose(request.session_id, call.tried)
        while call.gate.policy.paused or replica.down or (replica.watch and call.tried):
            call.start_waiting()
            await call.gate.resumed()
            replica = await self.replicas.settled(request.session_id, call.tried)
            if not call.gate.policy.paused:
                break
        call.end_waiting()
        if request.max_staleness is not None:
            current = call.gate.policy.version
            seen = [request.oldest_version, *(span[0] for span in (call.begun.versions if call.begun else ()))]
            oldest = min((version for version in seen if version is not None), default=current)
            if message := staleness_message(oldest, current, request.max_staleness):
                raise StaleRollout(message, retryable=False)
        return replica

    async def _attempt(self, call: _Call, replica: Replica) -> Generation:
        request, policy = call.request, call.gate.policy
        if policy.revision and self.endpoint.token_ids:
            request = replace(request, sampling=for_version(request.sampling, policy, self.endpoint))
        is_tenant = self.gates.has_own_state(request.model) and request.model != self.endpoint.base_model
        attempt = Attempt(request, policy.version, AdapterLabels() if is_tenant else replica.labels, call.begun)
        route: Route = self._chat if request.trained else self._untrained_route
        if request.is_rendered and self._paths.token_in:
            route = self._paths.token_in
        key = call.gate.enter(call.limit)
        try:
            response = await self._fit_and_send(route, attempt, replica)
        finally:
            call.gate.leave(key)
        return await route.read(response, attempt)

    async def _fit_and_send(self, route: Route, attempt: Attempt, replica: Replica) -> bytes:
        """Send a maximum that the engine takes. SGLang refuses one that the context has no room for, and with none
        stops where it is full. With none, vLLM applies the model's default length, and it cuts any other to fit."""
        request, endpoint = attempt.request, self.endpoint
        max_tokens, context = request.sampling.max_tokens, endpoint.max_model_len
        is_vllm_chat = route is self._chat and endpoint.engine == "vllm" and endpoint.token_ids
        if context and (max_tokens or context) >= (room := context - len(request.prompt_ids or b"") // 4):
            max_tokens = max(1, room) if is_vllm_chat else None
        try:
            return await self._send(route, attempt, max_tokens, replica)
        except ContextOverflow:
            if max_tokens is None or not request.trained:
                raise
            # Older versions of vLLM refuse as SGLang does, so they are told the exact room.
            ids = (await self._counter.prepare(request)).prompt_ids if is_vllm_chat else None
            max_tokens = context - len(ids) // 4 if context and ids else None
            if max_tokens is not None and max_tokens < 1:
                raise
            return await self._send(route, attempt, max_tokens, replica)

    def _send(self, route: Route, attempt: Attempt, max_tokens: int | None, replica: Replica) -> Awaitable[bytes]:
        request = attempt.request
        headers = (bearer(request.api_key) or self._headers) | {"X-Session-ID": request.session_id}
        url, body = route.url(replica.url, attempt), route.body(attempt, max_tokens)
        return self._send_to(replica, url, body, headers, request.session_id)

    async def _send_to(self, replica: Replica, url: str, body: Any, headers: dict[str, str], session_id: str) -> bytes:
        sending = self._http.send(url, body, headers, self._timeout)
        try:
            return await (sending if len(self.replicas.all) == 1 else replica.carry(sending, session_id))
        except HttpFailure as failure:
            if failure.suggests_outage:
                self.replicas.suspect(replica)
                if not failure.retryable:  # unless it refuses the probe too, as with a wrong key or a missing model
                    failure.retryable = await self.replicas.turns_out_down(replica)
            raise

    async def _is_up(self, replica: Replica) -> bool:
        try:
            await self._prober.probe(replica.url, self.endpoint)
        except HttpFailure as failure:
            return not failure.suggests_outage
        except HostError:  # it cannot be asked, which is no news of it
            return not replica.down
        return True

    async def _is_sampling(self, replica: Replica, seconds: float) -> bool:
        return await self._prober.is_sampling(replica.root, self.endpoint, seconds)


class _TokenInWherePossible:
    """A `Model` whose calls take token-in, but for those that only the chat route can serve."""

    renders = True

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return await self._inference.prepare_for(request, earlier, token_in=True)

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        if request.prompt_ids is None:
            request = await self.prepare(replace(request, needs_count=False))
        return await self._inference.generate(request, limit)
