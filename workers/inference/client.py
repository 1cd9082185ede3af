"""The one path from a worker to its inference servers. Its calls outlast faults, outages and weight updates."""

import asyncio
import os
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.policy import staleness_message
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import InferenceError, StaleRollout
from envserver.workers.inference.calls import (
    Aborted,
    AbortedMidway,
    Attempt,
    Begun,
    ContextOverflow,
    Earlier,
    Generation,
    ModelRequest,
    Route,
)
from envserver.workers.inference.chat import ChatRoute, UntrainedRoute
from envserver.workers.inference.counting import Counter
from envserver.workers.inference.discovery import GREETING, Prober
from envserver.workers.inference.gate import PolicyGate, PolicyGates
from envserver.workers.inference.http import Http, HttpFailure, bearer
from envserver.workers.inference.pace import Pace, size_of
from envserver.workers.inference.replicas import Replica, Replicas
from envserver.workers.inference.stalls import StallFinder
from envserver.workers.inference.versions import for_version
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
    _route: Route

    def __init__(self, config: RolloutConfig, http: Http) -> None:
        self._config = config
        self._http = http
        self._headers = bearer(os.environ.get(config.inference.api_key_var, "").strip())
        self.renders = config.inference.client == "tokens"
        self._prober = Prober(config, http, self._headers)
        self._timeout = config.timeout.model_call
        self._pace = Pace()
        self.gates = PolicyGates()
        self.replicas = Replicas(config.inference_urls, self._is_up, config.inference.outage_wait)

    async def connect(self, known: Endpoint | None = None) -> None:
        """Learn what the servers offer. `known` is what the pool has learnt, so a worker can start in an outage."""
        self.endpoint = await (self._prober.confirm(known) if known else self._prober.discover())
        if len(self.replicas.all) > 1:
            wait = self._config.inference.health_wait
            self.replicas.watch_each(StallFinder(self.replicas, self._pace, wait, self._is_up, self._is_sampling).watch)
        self._untrained_route = UntrainedRoute(self.endpoint.extended)
        if self.renders:
            await asyncio.to_thread(self._use_token_in)
        else:
            self._route = ChatRoute(self.endpoint)
            self._prepare = Counter(self._http, self._headers, self.endpoint, self.replicas).prepare

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return await self._prepare(request, earlier) if request.trained else request

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        if self.renders and request.prompt_ids is None:
            request = await self.prepare(request)
        call = _Call(request, limit, self.gates.of(request.model))
        try:
            return await self._config.retries.model.run(lambda: self._try(call))
        finally:
            call.end_waiting()

    async def post(self, path: str, body: dict[str, Any]) -> bytes:
        """Send any request once. `path` is from the server's root, above /v1."""
        return await self._http.send(self.replicas.choose("").root + path, body, self._headers, self._timeout)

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
        attempt = Attempt(request, policy.version, replica.labels, call.begun)
        route = self._route if request.trained else self._untrained_route
        key = call.gate.enter(call.limit)
        try:
            response = await self._fit_and_send(route, attempt, replica)
        finally:
            call.gate.leave(key)
        return await route.read(response, attempt)

    async def _fit_and_send(self, route: Route, attempt: Attempt, replica: Replica) -> bytes:
        # Some engines refuse a maximum that the context has no room for. With none, they stop where it is full.
        request = attempt.request
        max_tokens, context = request.sampling.max_tokens, self.endpoint.max_model_len
        if max_tokens and context and max_tokens >= context - len(request.prompt_ids or b"") // 4:
            max_tokens = None
        try:
            return await self._send(route, attempt, max_tokens, replica)
        except ContextOverflow:
            if max_tokens is None or not request.trained:
                raise
            return await self._send(route, attempt, None, replica)

    async def _send(self, route: Route, attempt: Attempt, max_tokens: int | None, replica: Replica) -> bytes:
        request = attempt.request
        headers = (bearer(request.api_key) or self._headers) | {"X-Session-ID": request.session_id}
        sending = self._http.send(route.url(replica.url), route.body(attempt, max_tokens), headers, self._timeout)
        try:
            return await (sending if len(self.replicas.all) == 1 else replica.carry(sending, request.session_id))
        except HttpFailure as failure:
            if failure.suggests_outage:
                self.replicas.suspect(replica)
                if not failure.retryable:  # unless it refuses the probe too, as with a wrong key or a missing model
                    failure.retryable = await self.replicas.turns_out_down(replica)
            raise

    def _use_token_in(self) -> None:
        from envserver.workers.inference.token_in import TokenIn  # the chat path never pays for it

        token_in = TokenIn(self._config, self.endpoint)
        if self._prober.greeting_ids:
            token_in.compare(GREETING, self._prober.greeting_ids)
        self._route, self._prepare = token_in, token_in.prepare

    async def _is_up(self, replica: Replica) -> bool:
        try:
            await self._prober.probe(replica.url, self.endpoint)
        except HttpFailure as failure:
            return not failure.suggests_outage
        return True

    async def _is_sampling(self, replica: Replica, seconds: float) -> bool:
        return await self._prober.is_sampling(replica.root, self.endpoint, seconds)
