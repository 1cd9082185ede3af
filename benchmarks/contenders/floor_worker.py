"""The floor's worker: HTTP calls, typed decodes, tools, the reward and a packed reply. It checks nothing."""

import asyncio
import struct
import sys
import tempfile
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec
import uvloop
import zmq
from aiohttp import web

from benchmarks.contenders.agent import converse
from benchmarks.contenders.floor_wire import Request, Result
from benchmarks.job import Job
from benchmarks.workload import ANSWER, MODEL, PROMPT, PYTHON, TOOLS, page, score


class Entry(msgspec.Struct, gc=False):
    logprob: float


class Logprobs(msgspec.Struct):
    content: list[Entry]


class Message(msgspec.Struct):
    content: str
    tool_calls: list[dict]


class Choice(msgspec.Struct):
    message: Message
    token_ids: list[int]
    logprobs: Logprobs


class Usage(msgspec.Struct):
    prompt_tokens: int


class Completion(msgspec.Struct):
    prompt_token_ids: msgspec.Raw
    usage: Usage
    choices: list[Choice]


decode_request = msgspec.msgpack.Decoder(Request).decode
Post = Callable[[bytes], Awaitable[bytes]]
decode_completion = msgspec.json.Decoder(Completion).decode
decode_ids = msgspec.json.Decoder(list[int]).decode


def with_aiohttp(url: str) -> Post:
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    http = aiohttp.ClientSession(connector=connector, headers=headers, read_bufsize=2**20)

    async def post(body: bytes) -> bytes:
        async with http.post(url, data=body) as response:
            return await response.read()

    return post


def with_envservers_client(url: str) -> Post:
    from envserver.workers.inference.connections import Connections

    connections = Connections()

    async def post(body: bytes) -> bytes:
        return (await connections.request(url, body, {})).body

    return post


async def run_code(code: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*PYTHON, code, cwd=folder, **pipes)
        return (await process.communicate())[0].decode()


async def use_tool(function: dict) -> str:
    arguments = msgspec.json.decode(function["arguments"])
    return page(arguments["words"]) if function["name"] == "read" else await run_code(arguments["code"])


class Rollout:
    """It trusts each prompt to extend the one before, so it decodes only the last one's ids."""

    def __init__(self, post: Post, request: Request) -> None:
        self._post, self._request = post, request
        self._loss_mask, self._logprobs = bytearray(), bytearray()

    async def call(self, body: dict) -> dict:
        body = body | {"max_tokens": self._request.max_tokens, "logprobs": True, "return_token_ids": True}
        self._last = completion = decode_completion(await self._post(msgspec.json.encode(body)))
        choice, read = completion.choices[0], completion.usage.prompt_tokens - len(self._loss_mask)
        sampled, reply = [entry.logprob for entry in choice.logprobs.content], choice.message
        self._loss_mask += bytes(read) + b"\1" * len(sampled)
        self._logprobs += bytes(4 * read) + struct.pack(f"<{len(sampled)}f", *sampled)
        return {"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls}

    def result(self, messages: list[dict]) -> Result:
        read, sampled = decode_ids(self._last.prompt_token_ids), self._last.choices[0].token_ids
        ids, reward = struct.pack(f"<{len(self._loss_mask)}i", *read, *sampled), score(messages[-1]["content"], ANSWER)
        return Result(self._request.example_id, reward, messages, ids, self._loss_mask, self._logprobs)


async def in_process(rollout: Rollout, has_tools: bool) -> list[dict]:
    messages = [{"role": "user", "content": PROMPT}]
    body = {"model": MODEL, "messages": messages} | ({"tools": TOOLS} if has_tools else {})
    while True:
        messages.append(reply := await rollout.call(body))
        if not reply["tool_calls"]:
            return messages
        for call in reply["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": await use_tool(call["function"])})


class Proxy:
    """The hop for the agent loop that envserver and `verifiers` run. It passes on the messages undecoded."""

    def __init__(self) -> None:
        self._rollouts: dict[str, Rollout] = {}
        self._decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

    async def start(self) -> None:
        server = await asyncio.get_running_loop().create_server(
            web.Server(self._handle, access_log=None), "127.0.0.1", 0
        )
        self._url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"

    async def converse(self, rollout: Rollout, has_tools: bool) -> list[dict]:
        self._rollouts[secret := str(id(rollout))] = rollout
        messages = await converse(self._url, secret, PROMPT, run_code if has_tools else None)
        del self._rollouts[secret]
        return messages

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        rollout = self._rollouts[request.headers["Authorization"].removeprefix("Bearer ")]
        reply = await rollout.call(self._decode(await request.read()))
        return web.Response(body=msgspec.json.encode({"choices": [{"message": reply}]}))


async def serve(job: Job, broker_address: str, options: list[str]) -> None:
    broker = zmq.Context().socket(zmq.DEALER)
    broker.hwm = 0
    broker.connect(broker_address)
    post = (with_envservers_client if "lean" in options else with_aiohttp)(f"{job.inference_url}/chat/completions")
    agent = in_process
    if "proxy" in options:
        await (proxy := Proxy()).start()
        agent = proxy.converse

    async def answer(client: bytes, request: bytes) -> None:
        rollout = Rollout(post, decode_request(request))
        result = rollout.result(await agent(rollout, job.workload.turns > 1))
        broker.send(client, zmq.SNDMORE)
        broker.send(msgspec.msgpack.encode(result))
        receive()  # the socket's descriptor signals edges only, and a send can swallow one

    def receive() -> None:
        while broker.get(zmq.EVENTS) & zmq.POLLIN.value:
            tasks.create_task(answer(broker.recv(), broker.recv()))

    async with asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().add_reader(broker.get(zmq.FD), receive)
        receive()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(Job.from_argument(), sys.argv[2], sys.argv[3:]))
