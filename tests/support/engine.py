"""A scripted stand-in for vLLM's chat API, served over real HTTP.

    with StandIn(lambda body: Say("4", reasoning="2 + 2")) as engine:
        ...  # talk to engine.url, then look at engine.calls

A token is one UTF-8 byte, or one of a few special ids. A reply renders as it was sampled, so a history that echoes it
gives a prompt that starts with the last turn's prompt and sampled ids.
"""

import asyncio
import contextlib
import inspect
import itertools
import json
import re
import threading
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from aiohttp import web

MODEL = "stand-in"
START, END, THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, IMAGE = range(256, 263)
TEXTS = [bytes([i]).decode(errors="replace") for i in range(256)] + [""] * 7
VLLM_ONLY_ARGUMENTS = ("return_token_ids", "top_k", "min_p", "repetition_penalty")


@dataclass
class Say:
    """A reply. A tool call's arguments are a dict, or a string sent as it is. `edit` changes the response in place."""

    content: str | None = None
    tool_calls: Sequence[tuple[str, dict | str]] = ()
    reasoning: str | None = None
    finish_reason: str | None = None
    edit: Callable[[dict], object] | None = None


@dataclass
class Fail:
    """An HTTP error, with vLLM's error body."""

    status: int
    message: str = "scripted failure"
    retry_after: float | str | None = None


class HalfBody:
    """A 200 whose connection drops halfway through the body."""


@dataclass
class Call:
    """A call, recorded as it arrives. `token_ids` and `logprobs` stay empty unless it is answered with a reply."""

    body: dict
    headers: Mapping[str, str]
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


def encode(text):
    return list(text.encode(errors="replace"))


def decode(ids):
    return bytes(i for i in ids if i < 256).decode(errors="replace")


def render(messages, tools=None):
    """The prompt ids for a conversation, ending with the opening of the assistant's turn."""
    ids = [START, *encode(f"tools\n{json.dumps(tools)}"), END, *b"\n"] if tools else []
    for message in messages:
        ids += [START, *encode(message["role"] + "\n"), *_render_message(message), END, *b"\n"]
    return [*ids, START, *b"assistant\n"]


def _render_message(message):
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    ids = [THINK, *encode(reasoning), END_THINK] if reasoning else []
    content = message.get("content") or ""
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            ids += encode(part["text"])
        else:
            ids += [IMAGE, *zlib.crc32(json.dumps(part, sort_keys=True).encode()).to_bytes(4)]
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        with contextlib.suppress(ValueError):  # like vLLM, which parses arguments before the template prints them
            arguments = json.dumps(json.loads(arguments))
        ids += [TOOL_CALL, *encode(f"{call['function']['name']} {arguments}"), END_TOOL_CALL]
    return ids


def _message(say):
    calls = [
        {
            "id": f"chatcmpl-tool-{uuid.uuid4().hex[:16]}",
            "type": "function",
            "function": {"name": name, "arguments": args if isinstance(args, str) else json.dumps(args)},
        }
        for name, args in say.tool_calls
    ]
    return {"role": "assistant", "content": say.content, "reasoning": say.reasoning, "tool_calls": calls}


def _cut_message(ids):
    """What vLLM's parsers make of an unfinished reply: no tool call, and perhaps reasoning alone."""
    split = 0 if ids[:1] != [THINK] else ids.index(END_THINK) if END_THINK in ids else len(ids)
    return _message(Say(decode(ids[split:]) or None, reasoning=decode(ids[:split]) or None))


def vllm_refusal(params, length, max_tokens, context):
    """Return the `Fail` with which vLLM refuses these sampling values for a prompt of this length, if it does."""
    stop, salt = params.get("stop"), params.get("cache_salt")
    stops = [stop] if isinstance(stop, str) else stop or ()
    top = params.get("top_logprobs") or params.get("logprobs") or 0
    problems = {
        f"max_tokens={max_tokens} cannot be greater than max_model_len={context}.": (max_tokens or 0) > context,
        f"This model's maximum context length is {context} tokens. Your prompt contains {length}.": length > context,
        "max_tokens must be at least 1, got 0.": length == context,
        "temperature must be in [0, 2].": not 0 <= params.get("temperature", 1) <= 2,
        "stop should have at most 4 items.": len(stops) > 4,
        "stop cannot contain an empty string.": "" in stops,
        "Parameter 'cache_salt' is not valid.": salt is not None and not re.fullmatch(r"[^/@\\\0]{1,128}", salt),
        f"Requested sample logprobs of {top}, which is greater than max allowed: 20": top > 20,
    }
    return next((Fail(400, message) for message, applies in problems.items() if applies), None)


def _error(fail):
    kind = {400: "BadRequestError", 404: "NotFoundError"}.get(fail.status, "InternalServerError")
    error = {"message": fail.message, "type": kind, "param": None, "code": fail.status}
    headers = {} if fail.retry_after is None else {"Retry-After": str(fail.retry_after)}
    return web.json_response({"error": error}, status=fail.status, headers=headers)


async def _half_body(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": "64"})
    await response.prepare(request)
    await response.write(b'{"id": "chatcmpl-0", "choices": ')
    request.transport.close()
    return response


class StandIn:
    """`script(body)`, plain or async, returns a str, `Say`, `Fail` or `HalfBody`. It runs on the server's loop.

    With `token_ids=False` the server acts as OpenAI's API does: it gives no ids and refuses vLLM's own arguments.
    """

    def __init__(self, script=None, token_ids=True, max_model_len=1_000_000):
        self.script = script or (lambda body: "Hello.")
        self.token_ids = token_ids
        self.max_model_len = max_model_len
        self.calls: list[Call] = []
        self.aborted = 0
        self.port = 0
        self._sampled = itertools.count()
        self._runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        """Start serving, on the same port as before if there was a before."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=MODEL, daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def stop(self):
        """Stop serving, and drop the calls in flight."""
        runner, self._runner = self._runner, None
        if runner:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _listen(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._chat)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = runner.addresses[0][1]
        return runner

    async def _models(self, request):
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "vllm" if self.token_ids else "openai"}
        limit = {"max_model_len": self.max_model_len} if self.token_ids else {}
        return web.json_response({"object": "list", "data": [model | limit]})

    async def _chat(self, request):
        body = await request.json()
        call = Call(body, request.headers.copy(), render(body["messages"], body.get("tools")), [], [])
        is_probe = "X-Envserver-Probe" in request.headers
        if not is_probe:
            self.calls.append(call)
        answer = self._refusal(call) or ("Hello." if is_probe else await self._run_script(body))
        if isinstance(answer, Fail):
            return _error(answer)
        if isinstance(answer, HalfBody):
            return await _half_body(request)
        return web.json_response(self._complete(call, Say(answer) if isinstance(answer, str) else answer))

    def _refusal(self, call):
        unknown = [] if self.token_ids else [name for name in VLLM_ONLY_ARGUMENTS if name in call.body]
        if unknown:
            plural = "s" if len(unknown) > 1 else ""
            return Fail(400, f"Unrecognized request argument{plural} supplied: {', '.join(sorted(unknown))}")
        if call.body.get("stream"):
            return Fail(400, "The stand-in does not stream.")
        max_tokens = call.body.get("max_completion_tokens") or call.body.get("max_tokens")
        return vllm_refusal(call.body, len(call.prompt_ids), max_tokens, self.max_model_len)

    async def _run_script(self, body):
        try:
            answer = self.script(body)
            return await answer if inspect.isawaitable(answer) else answer
        except asyncio.CancelledError:
            if self._runner:  # otherwise it was stop(), not the client
                self.aborted += 1
            raise

    def _complete(self, call, say):
        body, message = call.body, _message(say)
        ids = [*_render_message(message), END]
        finish_reason = say.finish_reason or ("tool_calls" if say.tool_calls else "stop")
        room = self.max_model_len - len(call.prompt_ids)
        room = min(room, body.get("max_completion_tokens") or body.get("max_tokens") or room)
        if len(ids) > room:
            ids, message, finish_reason = ids[:room], _cut_message(ids[:room]), "length"
        # 24 significant bits: each value is exact as a float32, and none repeats within 16 million tokens.
        call.token_ids, call.logprobs = ids, [-(next(self._sampled) % 2**24 + 1) / 2**20 for _ in ids]

        with_ids = body.get("return_token_ids")
        entries = [
            {"token": TEXTS[i], "logprob": logprob, "bytes": [i] if i < 256 else [], "top_logprobs": []}
            for i, logprob in zip(ids, call.logprobs, strict=True)
        ]
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": entries} if body.get("logprobs") else None,
            "finish_reason": finish_reason,
        }
        response = {
            "id": f"chatcmpl-{uuid.uuid4().hex[:16]}",
            "object": "chat.completion",
            "created": 0,
            "model": body.get("model", MODEL),
            "choices": [choice],
            "usage": {
                "prompt_tokens": len(call.prompt_ids),
                "completion_tokens": len(ids),
                "total_tokens": len(call.prompt_ids) + len(ids),
            },
        }
        if self.token_ids:
            choice |= {"stop_reason": None, "token_ids": list(ids) if with_ids else None}
            response |= {"prompt_logprobs": None, "prompt_token_ids": list(call.prompt_ids) if with_ids else None}
        if say.edit:
            say.edit(response)
        return response
