"""The engines that the suite is run on, and what each claims to do."""

import contextlib
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from envserver.workers.inference.tokenizer import Tokenizer
from tests.engines.cued_model import CONTEXT, DIGITS, REPLIES, reply_ids, write_cued_model
from tests.support.embedded import embedded_server
from tests.support.token_engine import TokenEngine

TRAITS = {
    "vllm": "vllm chat tokens weights parser aborts seeds grammar",
    "vllm-scale-out": "tokens weights aborts seeds grammar versions",
    "sglang": "sglang chat tokens weights parser aborts grammar versions masks",
    "sglang-router": "tokens weights aborts grammar versions",
    "llama.cpp": "no-ids",
    "embedded": "chat tokens weights seeds versions",
    "vllm-stand-in": "vllm chat tokens",
    "vllm-scale-out-stand-in": "tokens",
    "sglang-stand-in": "sglang chat tokens",
    "sglang-router-stand-in": "tokens",
}
"""A test's `needs` marker names traits, and it runs on the engines that have them all.

vllm, sglang          it keeps to that program's API in every detail that the suite looks at
chat, tokens          that client gets token ids from it
no-ids                neither client does, so it is for evaluation only
weights               it runs the model, and can load other weights
parser                its chat route parses tool calls
aborts                it can be told to cut its generations short
seeds                 a seed fixes a reply
grammar               it enforces `response_format`
versions              it says which weights sampled each token
masks                 it returns sampling masks
"""
_LOCAL = ["embedded", *(name for name in TRAITS if name.endswith("stand-in"))]
UNDER_TEST = [os.environ["ENGINE"]] if "ENGINE_URL" in os.environ else _LOCAL


@dataclass
class Engine:
    name: str
    url: str
    model: str
    folder: Path
    control_url: str = ""
    """The base URL of the server behind a router."""

    @cached_property
    def tokenizer(self):
        return Tokenizer(str(self.folder), "")

    @property
    def speaks_sglang(self):
        return self.name.startswith("sglang")

    def has(self, trait):
        return trait in TRAITS[self.name].split()

    def settings(self, client):
        """Return the server settings that reach this engine by a client."""
        return {"model": self.model, "inference": {"client": client}}

    def flags(self, client):
        inference = self.settings(client)["inference"]
        options = [word for name, value in inference.items() for word in (f"--inference.{name}", value)]
        return ["--inference-url", self.url, "--model", self.model, *options]

    def request(self, path, body=None):
        """Return the status and the parsed reply of a POST, or of a GET if there is no body."""
        return _request(self.url, path, body)

    def load_weights(self, folder, version):
        if self.name.startswith("vllm"):
            self._control("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            self._control("/update_weight_version", {"new_version": version})
        else:
            self._control("/update_weights_from_disk", {"model_path": str(folder), "weight_version": version})

    def abort_all(self):
        self._control(*(("/abort_request", {"abort_all": True}) if self.speaks_sglang else ("/abort_requests", {})))

    def _control(self, path, body):
        status, reply = _request(self.control_url or self.url, path, body)
        assert status == 200, reply


@contextlib.contextmanager
def started(name, scratch):
    if "ENGINE_URL" in os.environ:
        model = os.environ["ENGINE_MODEL"]
        yield Engine(name, os.environ["ENGINE_URL"], model, Path(model), os.environ["ENGINE_WORKER_URL"])
        return
    folder = write_cued_model(scratch)
    if name == "embedded":
        with embedded_server("--model", folder) as url:
            yield Engine(name, url, str(folder), folder)
    else:
        with TokenEngine(folder, kind=name.partition("-")[0], max_model_len=CONTEXT) as stand_in:
            stand_in.scale_out, stand_in.routed = "scale-out" in name, "router" in name
            stand_in.script = lambda prompt: _as_the_model_would(stand_in.tokenizer, prompt)
            yield Engine(name, stand_in.url, "base", folder)


def _as_the_model_would(tokenizer, prompt):
    return next((reply_ids(tokenizer, cue) for cue in REPLIES if cue in prompt), DIGITS * CONTEXT)


def _request(url, path, body):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url.removesuffix("/v1") + path, data, {"Content-Type": "application/json"})
    try:
        response = urllib.request.urlopen(request, timeout=200)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith(("{", "[")) else text
