"""Starting and stopping the embedded model's process."""

import os
import socket

import aiohttp
import psutil
import pytest

from envserver._embedded import DEFAULT_MODEL, embedded_model
from envserver.workers.errors import ConfigError
from tests.support.embedded import embedded_url, write_tiny_model  # noqa: F401
from tests.support.server import Command, Serve, alive, wait_for


@pytest.fixture
def unreachable_hub(monkeypatch):
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{bound.getsockname()[1]}")
        yield


async def test_serves_a_folder_from_its_own_process_group_until_left(tmp_path):
    async with embedded_model(str(write_tiny_model(tmp_path))) as url, aiohttp.ClientSession() as http:
        [child] = [child for child in psutil.Process().children() if str(tmp_path) in child.cmdline()]
        assert os.getpgid(child.pid) != os.getpgid(0)
        for given, length in [({}, 12), ({"max_tokens": 512}, 12), ({"max_tokens": 3}, 3)]:
            body = {"messages": [{"role": "user", "content": "t3 " * 500}], "ignore_eos": True} | given
            reply = await (await http.post(f"{url}/chat/completions", json=body)).json()
            assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (length, "length")
    assert not child.is_running()


def test_ends_when_its_parent_is_killed(tmp_path):
    with Serve("reverse-text", "--model", write_tiny_model(tmp_path)) as server:
        [model] = [child for child in server.descendants() if str(tmp_path) in child.cmdline()]
        server.process.kill()
        wait_for(lambda: not alive(model))


@pytest.mark.usefixtures("embedded_url", "unreachable_hub")
async def test_a_second_start_needs_no_hub():
    async with embedded_model() as url:
        assert url.endswith("/v1")


@pytest.mark.usefixtures("unreachable_hub")
async def test_an_unreachable_hub_names_the_model_and_the_way_round(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConfigError, match=f"{DEFAULT_MODEL}.*--inference-url"):
        async with embedded_model():
            pass


def test_an_incomplete_config_is_one_line(tmp_path):
    write_tiny_model(tmp_path, {"vocab_size": None})
    with Command("model", tmp_path, "--listen", "127.0.0.1:0") as command:
        assert command.wait() == 1
    [line] = command.lines
    assert "config.json" in line and "vocab_size" in line


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "gpt2"}, "'gpt2' model"), ({"rope_scaling": {"rope_type": "llama3"}}, "uses rope_scaling")],
)
async def test_another_architecture_is_refused(tmp_path, config, cause):
    with pytest.raises(ConfigError, match=cause):
        async with embedded_model(str(write_tiny_model(tmp_path, config))):
            pass
