"""Secrets, refusals, hang-ups and retries."""

import asyncio
import contextlib
import itertools
import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp
import pytest
from aiohttp import web

from envserver.workers.errors import InferenceError
from envserver.workers.harnesses.episode import ProxyAccess
from envserver.workers.proxy import relay
from envserver.workers.proxy.server import MOST_OPEN_REQUESTS, Proxy
from envserver.workers.session.session import RolloutStopped
from tests.support.agents import assert_exact
from tests.support.conversations import through
from tests.support.engine import Fail, Say, StandIn
from tests.support.token_engine import TokenEngine, write_tokenizer
from tests.workers.proxy.clients import Chat, Messages, Responses, every_dialect, play, streamed_or_not, talking

HELLO = {"messages": [{"role": "user", "content": "Hello."}]}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def post(access, body, path=Chat.path, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body)
    headers["Authorization"] = f"Bearer {access.secret}"
    async with aiohttp.ClientSession() as http, http.post(access.url + path, data=data, headers=headers) as response:
        return response.status, await response.json()


async def text_of(access, body=HELLO, retry=0):
    _, reply = await post(access, body, **{"X-Stainless-Retry-Count": str(retry)})
    return reply["choices"][0]["message"]["content"]


@contextlib.asynccontextmanager
async def connection(access, length, body=b""):
    """A request sent by hand, whose connection drops on exit."""
    address = urlsplit(access.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {Chat.path} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {access.secret}\r\nContent-Length: {length}\r\n\r\n"
    writer.write(head.encode() + body)
    try:
        yield reader
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def bare_proxy(complete=None):
    """With no rollout around it to cancel the caller when a call fails."""
    proxy = Proxy()
    [port] = set(await asyncio.gather(proxy.start(), proxy.start()))
    try:
        secret = proxy.admit(SimpleNamespace(model="m", complete=complete))
        yield proxy, ProxyAccess(f"http://127.0.0.1:{port}", secret)
    finally:
        await proxy.close()


def counting():
    numbers = itertools.count(1)
    return lambda body: f"reply {next(numbers)}"


async def test_a_wrong_secret_and_a_huge_body_are_refused_before_the_body_is_sent():
    async with bare_proxy() as (_, access):
        async with connection(ProxyAccess(access.url, "wrong"), 10) as reader:
            assert b" 401 " in await reader.readline()
        async with connection(access, relay.BODY_LIMIT + 1) as reader:
            assert b" 413 " in await reader.readline()


async def test_a_client_that_waits_to_send_its_body_is_told_to_go_on():
    async def echo(request):
        return web.json_response(await request.json())

    async with bare_proxy() as (proxy, access), aiohttp.ClientSession() as http:
        proxy.mount(access.secret, "/mcp", echo)
        body, headers = ["x" * (2 << 20)], {"X-Api-Key": access.secret}
        async with asyncio.timeout(60), http.post(f"{access.url}/mcp", json=body, headers=headers, expect100=True) as r:
            assert await r.json() == body


@every_dialect
async def test_a_revoked_secret_opens_nothing(dialect):
    async with bare_proxy() as (proxy, access), talking(dialect, access) as talk:
        proxy.revoke(access.secret)
        with pytest.raises(talk.sdk.AuthenticationError):
            await talk.turn()
        assert not proxy._guests


async def test_a_mount_serves_one_secret_and_revoking_cancels_its_bounded_requests():
    waiting = set()

    async def wait(request):
        waiting.add(token := object())
        try:
            await asyncio.Event().wait()
        finally:
            waiting.remove(token)

    async def echo(request):
        return web.json_response(await request.json())

    async with bare_proxy() as (proxy, access):
        proxy.mount(access.secret, "/mcp", echo)
        proxy.mount(access.secret, "/wait", wait)
        neighbour = ProxyAccess(access.url, proxy.admit(SimpleNamespace(model="m")))
        assert await post(access, [1], "/mcp") == (200, [1])
        assert (await post(neighbour, [1], "/mcp"))[0] == 404
        calls = [asyncio.create_task(post(access, {}, "/wait")) for _ in range(MOST_OPEN_REQUESTS)]
        await until(lambda: len(waiting) == MOST_OPEN_REQUESTS)
        assert (await post(access, [1], "/mcp"))[0] == 429
        proxy.revoke(access.secret)
        ends = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(end, aiohttp.ClientConnectionError) for end in ends)
        assert not waiting


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


MALFORMED = [
    *((dialect, body, "malformed") for dialect in (Chat, Responses, Messages) for body in (b"", b"{", b"[]", b"\xff")),
    (Chat, b'{"x":' + b"[" * 100_000, "malformed"),
    (Chat, b'{"messages": [{"role": "user", "content": "\xff"}]}', "malformed"),
    (Chat, HELLO | {"n": 2}, "n must be 1"),
    (Chat, {"messages": []}, "no messages"),
    (Chat, {"messages": [{"role": "robot"}]}, "messages[0].role"),
    (Chat, {"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
    (Chat, HELLO | {"tool_choice": {"function": {"name": "absent"}}}, "absent"),
    (Chat, HELLO | {"response_format": {"type": "json_schema"}}, "json_schema"),
    (Chat, {"messages": user({"type": "image_url", "image_url": {"url": "file:///a.png"}})}, "inline"),
    (Responses, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
    (Responses, {"input": [{"type": "function_call", "name": "x"}]}, "call_id"),
    (Responses, {"input": "x", "conversation": "c"}, "conversation"),
    (Responses, {"input": user({"type": "input_image", "file_id": "f"})}, "inline"),
    (Messages, {"messages": user({"type": "document"})}, "document"),
    (Messages, {"messages": user({"type": "thinking", "thinking": "x"})}, "thinking"),
]


async def test_a_malformed_request_is_refused_in_its_dialect_and_the_rollout_goes_on():
    async def agent(access):
        for dialect, body, cause in MALFORMED:
            status, reply = await post(access, body, dialect.path)
            assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
            assert cause in reply["error"]["message"]
            assert ("type" in reply) == (dialect is Messages)
        await post(access, {"messages": [{"role": "user", "content": "half an emoji: \ud83d"}]})

    with StandIn() as engine:
        output = await play(agent, engine)
    assert (output.reward, output.prompt) == (1.0, [{"role": "user", "content": "half an emoji: ?"}])
    assert len(engine.calls) == 1


@every_dialect
@pytest.mark.parametrize("when", ["whole", "before the stream", "in the stream"])
@pytest.mark.parametrize(
    ("error", "words"), [(RolloutStopped("max_turns"), "max_turns"), (InferenceError("x"), "fail")]
)
async def test_the_sdks_raise_and_do_not_retry_when_the_rollout_is_over(dialect, when, error, words, monkeypatch):
    calls = []
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.001 if when == "in the stream" else 60)

    async def complete(*call, untrusted):
        calls.append(call)
        await asyncio.sleep(0.02)
        raise error

    async with bare_proxy(complete) as (_, access), talking(dialect, access, when != "whole") as talk:
        with pytest.raises(talk.sdk.APIError if when == "in the stream" else talk.sdk.BadRequestError, match=words):
            await talk.turn()
    assert len(calls) == 1


async def test_a_limit_is_scored_and_an_engine_fault_is_not():
    async def agent(access):
        while True:
            await post(access, HELLO)

    with StandIn() as engine:
        output = await play(agent, engine, limits={"max_turns": 2})
    assert (output.reward, output.stop_condition, len(output.trajectory)) == (1.0, "max_turns", 2)
    with StandIn(lambda body: Fail(403)) as engine:
        output = await play(agent, engine)
    assert output.reward is None
    assert "scripted failure" in output.error.message


@pytest.mark.parametrize("status", [400, 413, 422])
async def test_a_request_that_the_engine_refuses_unscores_the_rollout_only_before_its_first_turn(status):
    bad = {"messages": [{"role": "user", "content": "Bad."}]}

    async def agent(access):
        await text_of(access)
        answer, body = await post(access, bad)
        assert answer == 400
        assert str(engine.port) not in body["error"]["message"]
        await text_of(access)

    with StandIn(lambda body: Fail(status) if body["messages"] == bad["messages"] else "Fine.") as engine:
        output = await play(agent, engine)
        assert_exact(output, engine.calls)
        assert (output.reward, len(output.trajectory)) == (1.0, 2)
        output = await play(lambda access: post(access, bad), engine)
    assert (output.reward, output.error.type) == (None, "InferenceError")


async def test_an_engine_that_fails_after_a_turn_still_unscores_the_rollout():
    async def agent(access):
        await text_of(access)
        await post(access, HELLO)

    with StandIn(lambda body: "Fine." if len(engine.calls) == 1 else Fail(500)) as engine:
        assert (await play(agent, engine)).reward is None


async def test_a_request_that_the_renderer_refuses_does_not_unscore_the_rollout(tmp_path):
    picture = {"messages": user({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}})}

    async def agent(access):
        await text_of(access)
        assert (await post(access, picture))[0] == 400

    with TokenEngine(write_tokenizer(tmp_path)) as engine:
        assert (await play(agent, engine, **through(engine, "tokens"))).reward == 1


@every_dialect
async def test_malformed_arguments_in_an_agents_history_never_reach_the_engine(dialect):
    async def agent(access):
        async with talking(dialect, access) as talk:
            talk.answer(await talk.turn())
            await talk.turn()

    with StandIn(lambda body: "Done." if engine.calls[1:] else Say(None, [("add", '{"a": ')])) as engine:
        output = await play(agent, engine)
    assert_exact(output, engine.calls)
    [call] = next(message for message in engine.calls[1].body["messages"] if "tool_calls" in message)["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"invalid": '{"a": '}


@every_dialect
async def test_a_stream_is_kept_alive_while_the_engine_works(dialect, monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.01)
    chunks = []

    async def slow(body):
        await until(lambda: len(chunks) >= 4)
        return "Done."

    async def listen(response):
        async def counted(stream=response.stream):
            async for chunk in stream:
                chunks.append(chunk)
                yield chunk

        response.stream = type("Counted", (type(response.stream).__mro__[1],), {"__aiter__": lambda _: counted()})()

    async def agent(access):
        http = dialect.sdk.DefaultAsyncHttpxClient(event_hooks={"response": [listen]})
        async with talking(dialect, access, streamed=True, http_client=http) as talk:
            await talk.turn()
            assert talk.usage == (len(engine.calls[0].prompt_ids), len(engine.calls[0].token_ids))

    with StandIn(slow) as engine:
        assert_exact(await play(agent, engine), engine.calls)


@every_dialect
@streamed_or_not
async def test_hanging_up_aborts_the_call_and_records_nothing(dialect, streamed):
    async def hang_once(body):
        if len(engine.calls) == 1:
            await asyncio.Event().wait()
        return "Done."

    async def agent(access):
        async with talking(dialect, access, streamed) as talk:
            abandoned = asyncio.create_task(talk.turn())
            await until(lambda: engine.calls)
            abandoned.cancel()
            await until(lambda: engine.aborted)
            await talk.turn()

    with StandIn(hang_once) as engine:
        output = await play(agent, engine)
    assert_exact(output, engine.calls)
    assert (len(engine.calls), len(output.trajectory)) == (2, 1)


@every_dialect
async def test_an_sdk_that_loses_a_reply_gets_it_again_and_a_second_sample_is_new(dialect):
    responses = []

    async def lose_the_first(response):
        responses.append(response)
        if len(responses) == 1:
            await response.aread()
            response.status_code, response.headers["retry-after-ms"] = 502, "1"

    async def agent(access):
        http = dialect.sdk.DefaultAsyncHttpxClient(event_hooks={"response": [lose_the_first]})
        async with talking(dialect, access, http_client=http) as talk, talking(dialect, access) as again:
            await talk.turn()
            await again.turn()
            assert "reply 1" in talk.reply.to_json()
            assert "reply 2" in again.reply.to_json()

    with StandIn(counting()) as engine:
        output = await play(agent, engine)
    assert_exact(output, engine.calls)
    assert (len(responses), len(output.trajectory)) == (2, 2)


async def test_a_retry_that_overtakes_its_hang_up_shares_the_first_call():
    arrived = []

    async def slow(body):
        await until(lambda: arrived)
        await asyncio.sleep(0.1)
        return f"reply {len(engine.calls)}"

    async def agent(access):
        first = asyncio.create_task(text_of(access))
        await until(lambda: engine.calls)
        arrived.append(True)
        assert await text_of(access, retry=1) == await first == "reply 1"

    with StandIn(slow) as engine:
        assert len((await play(agent, engine)).trajectory) == 1


async def test_the_retry_of_an_aborted_second_sample_is_not_given_the_first():
    async def hang_on_the_second(body):
        if len(engine.calls) == 2:
            await asyncio.Event().wait()
        return f"reply {len(engine.calls)}"

    async def agent(access):
        assert await text_of(access) == "reply 1"
        second = asyncio.create_task(text_of(access))
        await until(lambda: len(engine.calls) == 2)
        second.cancel()
        assert await text_of(access, retry=1) == "reply 3"

    with StandIn(hang_on_the_second) as engine:
        assert_exact(await play(agent, engine), engine.calls)


async def test_a_reply_cut_off_in_the_sending_is_given_to_the_next_equal_request():
    large = "x" * (24 << 20)  # more than a socket holds

    def enlarge(response):
        response["choices"][0]["message"]["content"] = large

    async def agent(access):
        body = json.dumps(HELLO).encode()
        async with connection(access, len(body), body) as reader:
            assert b" 200 " in await reader.readline()
        await post(access, b"")  # by its answer, the server has seen the hang-up
        assert len(await text_of(access)) == len(large)

    with StandIn(lambda body: Say("x", edit=enlarge)) as engine:
        assert len((await play(agent, engine)).trajectory) == 1
