"""An inference stand-in that answers at once, with replies in vLLM's shapes that it encoded beforehand."""

import asyncio
import contextlib
import functools
import http.client
import json
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import uvloop
from aiohttp import web
from msgspec import Raw
from msgspec.json import encode

from benchmarks.processes import ProcessTree, clean_environment
from benchmarks.workload import END_OF_RESULT_ID, GREETING_ID, MODEL, Workload

_MODELS = {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 2**20}]}


class Meter(msgspec.Struct):
    body_bytes: int = 0
    most_open: int = 0


@contextlib.contextmanager
def instant_engine(workload: Workload, scratch: Path) -> Iterator[str]:
    """Run the stand-in in a process of its own, and give its base URL."""
    argv = [sys.executable, "-m", "benchmarks.instant_engine", json.dumps(asdict(workload))]
    with ProcessTree(argv, clean_environment(scratch), scratch / "stand-in.log", piped=True) as engine:
        port = engine.root.stdout.readline().decode().strip()
        if not port:
            raise engine.failure("did not start")
        yield f"http://127.0.0.1:{port}/v1"


def reset(url: str, delay: float = 0) -> Meter:
    """Returns what the stand-in has seen since the last reset. From now on, a call takes `delay` seconds."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", "/reset", str(delay))
        return msgspec.json.decode(connection.getresponse().read(), type=Meter)


class _Prompt(msgspec.Struct):
    prompt: Raw


class _Replies:
    """Each route tells the turn from the number of tool results in the request."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._chats, prompt = [], []
        for turn in range(workload.turns):
            prompt += workload.read_ids(turn)
            self._chats.append(_whole(self._chat_choice(turn), len(prompt), workload.tokens, prompt))
            prompt += workload.sampled_ids(turn)
        self._completion_fields = functools.cache(self._completion_fields)
        self._generated = functools.cache(self._generated)

    def chat(self, body: bytes) -> bytes:
        return self._chats[body.count(b'"tool_call_id"')]

    def completion(self, body: bytes) -> bytes:
        prompt = bytes(msgspec.json.decode(body, type=_Prompt).prompt)
        choice = self._completion_fields(prompt.count(b"%d" % END_OF_RESULT_ID)) | {"prompt_token_ids": Raw(prompt)}
        return _whole(choice, prompt.count(b",") + 1, self._workload.tokens)

    def generate(self, body: bytes) -> bytes:
        start = body.index(b"[", body.index(b'"token_ids"'))
        read = body.count(b",", start, body.index(b"]", start)) + 1
        return self._generated(body.count(b",%d," % END_OF_RESULT_ID), read)

    def _chat_choice(self, turn: int) -> dict:
        workload, (name, arguments) = self._workload, self._workload.call()
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [] if workload.is_last(turn) else [{"id": f"call_{turn}", "type": "function", "function": function}]
        message = {"role": "assistant", "content": workload.content(turn), "refusal": None, "reasoning": None}
        entries = [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for (text, _), logprob in zip(workload.sampled(turn), workload.logprobs(turn), strict=True)
        ]
        return {
            "message": message | {"tool_calls": calls},
            "logprobs": {"content": entries},
            "finish_reason": "tool_calls" if calls else "stop",
            "token_ids": workload.sampled_ids(turn),
        }

    def _completion_fields(self, turn: int) -> dict:
        texts, logprobs = [text for text, _ in self._workload.sampled(turn)], self._workload.logprobs(turn)
        details = {
            "text_offset": list(range(0, 6 * len(texts), 6)),
            "token_logprobs": logprobs,
            "tokens": texts,
            "top_logprobs": [{text: logprob} for text, logprob in zip(texts, logprobs, strict=True)],
        }
        fields = {"text": "".join(texts), "logprobs": details, "token_ids": self._workload.sampled_ids(turn)}
        return {name: Raw(encode(value)) for name, value in fields.items()} | {"finish_reason": "stop"}

    def _generated(self, turn: int, read: int) -> bytes:
        ids = self._workload.sampled_ids(turn)
        entries = [
            {"token": f"token_id:{token_id}", "logprob": logprob, "bytes": None, "top_logprobs": []}
            for token_id, logprob in zip(ids, self._workload.logprobs(turn), strict=True)
        ]
        choice = {"index": 0, "logprobs": {"content": entries}, "finish_reason": "stop", "token_ids": ids}
        return encode(
            {"request_id": "0", "choices": [choice], "usage": _usage(read, len(ids)), "prompt_logprobs": None}
        )


def _usage(read: int, sampled: int) -> dict:
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}


def _whole(choice: dict, read: int, sampled: int, prompt_ids: list[int] | None = None) -> bytes:
    usage = _usage(read, sampled)
    choices = [{"index": 0, **choice, "stop_reason": None}]
    reply = {"id": "0", "created": 0, "model": MODEL, "choices": choices, "usage": usage, "prompt_logprobs": None}
    return encode(reply | {"prompt_token_ids": prompt_ids})


def _probe_reply() -> bytes:
    choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "length", "token_ids": [GREETING_ID]}
    return _whole(choice | {"logprobs": {"content": [{"token": "Hi", "logprob": -0.5}]}}, 1, 1, [GREETING_ID])


class _Server:
    def __init__(self) -> None:
        self._meter, self._delay, self._open = Meter(), 0.0, 0

    async def reset(self, request: web.Request) -> web.Response:
        meter, self._meter, self._delay = self._meter, Meter(), float(await request.read())
        return web.Response(body=encode(meter))

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response(_MODELS)

    async def answer(self, reply_to: Callable[[bytes], bytes], request: web.Request) -> web.Response:
        body = await request.read()
        if self._delay:
            self._open += 1
            self._meter.most_open = max(self._meter.most_open, self._open)
            await asyncio.sleep(self._delay)
            self._open -= 1
        is_chat_probe = "X-Envserver-Probe" in request.headers and request.path.startswith("/v1/")
        reply = _probe_reply() if is_chat_probe else reply_to(body)
        self._meter.body_bytes += len(body) + len(reply)
        return web.Response(body=reply, content_type="application/json")


def main() -> None:
    replies, server = _Replies(Workload(**json.loads(sys.argv[1]))), _Server()
    app = web.Application(client_max_size=2**26)
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/reset", server.reset)
    app.router.add_post("/v1/chat/completions", functools.partial(server.answer, replies.chat))
    app.router.add_post("/v1/completions", functools.partial(server.answer, replies.completion))
    app.router.add_post("/inference/v1/generate", functools.partial(server.answer, replies.generate))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, backlog=4096, access_log=None, print=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main()
