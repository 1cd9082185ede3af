"""The client behind the environment's interception server: each call goes to the worker."""

import time
from typing import Any

from verifiers.v1.clients import Client, EvalClientConfig
from verifiers.v1.clients.client import RelayReply, resolve_client
from verifiers.v1.errors import ProviderError
from verifiers.v1.interception import server

from envserver._verifiers.v0_4.host.link import link

CONFIG = EvalClientConfig(base_url="envserver://worker", api_key_var="ENVSERVER_NEEDS_NO_KEY")
_OPTIONS = ("stop", "tool_choice", "parallel_tool_calls", "response_format")


class WorkerClient(Client):
    async def get_response(self, dialect: Any, body: Any, *_: Any, session_id: str | None = None, **__: Any) -> Any:
        playing = link.playing
        if not dialect.upstream_path.endswith("/chat/completions"):
            raise playing.fail("TasksetError", f"its harness calls {dialect.upstream_path}, and only chat is served")
        name, trace = next(pair for pair in playing.traces.items() if pair[1].id == session_id)
        model = None if body["model"] == playing.model else body["model"]
        answer = await link.ask(
            "complete",
            agent=name,
            train=trace.agent.trainable and model is None,
            model=model,
            messages=body["messages"],
            tools=body.get("tools"),
            options={option: body[option] for option in _OPTIONS if body.get(option) is not None},
        )
        if "stop" in answer:
            trace.stop(answer["stop"])
            raise ProviderError(f"rollout stopped: {answer['stop']}", status_code=400)
        return response(dialect, body["model"], answer)

    async def relay(self, dialect: Any, body: Any, session_id: str | None = None, headers: Any = None) -> Any:
        whole = await self.get_response(dialect, body, session_id=session_id)

        async def chunks() -> Any:
            for event in dialect.stream_events(whole.raw):
                yield event

        return RelayReply("text/event-stream", chunks(), self.close)


def response(dialect: Any, model: str, answer: dict[str, Any]) -> Any:
    read, sampled = answer["usage"]
    raw = {
        "id": "chatcmpl-envserver",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": answer["message"], "finish_reason": answer["finish_reason"]}],
        "usage": {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled},
    }
    parsed = dialect.parse_response(dialect.validate_response(raw))
    parsed.raw = raw
    return parsed


def install() -> None:
    server.resolve_client = lambda config: WorkerClient() if config == CONFIG else resolve_client(config)
