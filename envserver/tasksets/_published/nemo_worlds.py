"""The two ways to play a NeMo Gym resources server: seed, tools and verify; or reset and step."""

import json
import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp

from envserver import ScoringError, TasksetError, ToolServerError
from envserver.tasksets._published import responses
from envserver.tasksets._published.remote import check_health, reaching
from envserver.tasksets._published.steps import (
    Crash,
    Message,
    Reply,
    Step,
    StepsConfig,
    World,
    arguments_of,
    said,
    tool_result,
)

_NOTHING = {"role": "assistant", "content": ""}
_LOST_SESSION = re.compile("session|reset", re.IGNORECASE)
_CRASHES = (400, 422, 500)
"""The statuses that a reply can cause. Any other failure is the server's, or that of a gateway before it."""


class Answer(NamedTuple):
    route: str
    status: int
    text: str

    def json(self) -> Any:
        if self.status >= 300:
            raise TasksetError(f"/{self.route} answered {self.status}: {self.text[:1000]}")
        try:
            return json.loads(self.text)
        except ValueError:
            raise ToolServerError(f"/{self.route} did not answer with JSON: {self.text[:200]}") from None


class NemoWorld(World):
    def __init__(
        self,
        config: StepsConfig,
        http: aiohttp.ClientSession,
        locate: Callable[[], Awaitable[str]],
        row: dict[str, Any],
    ) -> None:
        super().__init__(config)
        self._http = http
        self._locate = locate
        self._row = row
        self._request = row["responses_create_params"]
        self.tools, self.options = responses.tools(self._request), responses.options(self._request)

    async def open(self) -> None:
        self._url = await self._locate()

    async def check_health(self) -> None:
        await check_health(self._http, self._url)

    async def close(self) -> None:
        await self._http.close()

    async def _post(self, route: str, body: dict[str, Any]) -> Answer:
        with reaching(self._url):
            async with self._http.post(f"{self._url}/{quote(route)}", json=body, allow_redirects=False) as response:
                answer = Answer(route, response.status, await response.text(errors="replace"))
        if answer.status > 500:
            raise ToolServerError(f"/{route} answered {answer.status}: {answer.text[:1000]}")
        return answer


class VerifiedWorld(NemoWorld):
    """Each tool is a route, and /verify scores the whole exchange."""

    async def reset(self) -> list[Message]:
        self._replies: list[Reply] = []
        self._output: list[responses.Item] = []
        (await self._post("seed_session", self._row)).json()
        return []

    async def step(self, reply: Reply) -> Step:
        self._replies.append(reply)
        self._output += responses.items(reply.message)
        results = []
        for call in () if reply.is_cut else reply.message.get("tool_calls", ()):
            text = await self._call(call)
            self._output.append({"type": "function_call_output", "call_id": call["id"], "output": text})
            results.append(tool_result(call, text))
        return Step(results, is_finished=not results and not reply.is_cut)

    async def finish(self) -> None:
        self._output = self._output or responses.items(_NOTHING)
        answer = await self._verify(self._output)
        if answer.status in _CRASHES:
            answer = await self._verify(self._output)
        if answer.status in _CRASHES and (empty := await self._verify(responses.items(_NOTHING))).status == 200:
            # The verifier works, so the reply broke it. Unscored, that would be a way out of a low reward.
            self.has_crashed, self.final_reward = True, min(0, _verdict(empty)["reward"])
        else:
            verdict = _verdict(answer)
            self.final_reward, self.metrics = verdict["reward"], verdict.get("reward_components") or {}

    async def _verify(self, output: list[responses.Item]) -> Answer:
        return await self._post(
            "verify", self._row | {"response": responses.response(self._request, output, self._replies)}
        )

    async def _call(self, call: dict[str, Any]) -> str:
        name = call["function"]["name"]
        if name not in (tool["function"]["name"] for tool in self.tools or ()):  # or the policy could call /verify
            return json.dumps({"error": f"Unknown tool {name[:100]!r}"})
        try:
            arguments = arguments_of(call)
        except ValueError as error:
            return json.dumps({"error": f"Invalid tool call arguments: {error}"})
        return (await self._post(name, arguments)).text


def _verdict(answer: Answer) -> Any:
    if answer.status >= 300:
        raise ScoringError(f"/verify answered {answer.status}: {answer.text[:1000]}")
    verdict = answer.json()
    older = verdict.get("instance_config")
    if verdict.get("mask_sample") or (isinstance(older, dict) and older.get("mask_sample")):
        reasons = [str(verdict[name]) for name in ("failure_kind", "failure_reason") if verdict.get(name)]
        raise ScoringError(": ".join(["the server masked this sample", *reasons]))
    if not isinstance(verdict.get("reward"), int | float):
        raise ScoringError(f"/verify gave {verdict.get('reward')!r} as its reward")
    return verdict


class SteppedWorld(NemoWorld):
    """/step is given each reply, and answers with an observation and a reward."""

    max_steps: int | None = 10
    _supports: dict[str, Any] | None = None
    """The info from /reset, in which a server lists its optional features."""

    async def reset(self) -> list[Message]:
        state = (await self._post("reset", self._row)).json()
        self._supports = state.get("info") or {}
        return [said(state["observation"])] if state.get("observation") else []

    async def step(self, reply: Reply) -> Step:
        answer = await self._step(reply)
        if answer.status in _CRASHES:
            empty = await self._step(reply._replace(message=_NOTHING))
            # Some servers answer 400 to any reply with no action in it, and also when they have lost the session.
            if empty.status == 200 or (empty.status == 400 and not _LOST_SESSION.search(empty.text)):
                self.earned += min(0, empty.json()["reward"]) if empty.status == 200 else 0
                raise Crash(f"/step answered {answer.status}: {answer.text}")
        state = answer.json()
        info = state.get("info") or {}
        self.earned += state["reward"]
        outputs = {output["call_id"]: output["output"] for output in info.get("tool_outputs", ())}
        messages = [tool_result(call, outputs.get(call["id"], "")) for call in reply.message.get("tool_calls", ())]
        if state.get("observation") or not messages:
            messages.append(said(state.get("observation") or ""))
        return Step(messages, state["terminated"] or state["truncated"], state["truncated"])

    async def close(self) -> None:
        try:
            if self._supports and self._supports.get("supports_explicit_close"):
                (await self._post("close", {})).json()
        finally:
            await super().close()

    async def _step(self, reply: Reply) -> Answer:
        body = self._row | {"response": responses.response(self._request, responses.items(reply.message), [reply])}
        if self._supports and self._supports.get("supports_step_idempotency"):
            body["_ng_step_request_id"] = uuid.uuid4().hex
        return await self._post("step", body)
