"""The embedded model as a fixture. Import `embedded_url` into a test module or a conftest.py to use it."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

_URL = pytest.StashKey[str]()


@contextmanager
def embedded_server(*flags):
    """Yields the base URL, or skips the test when the model can be neither found in the cache nor downloaded."""
    command = [sys.executable, "-m", "envserver", "model", "--listen", "127.0.0.1:0", *flags]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not (url := process.stdout.readline().strip()):
                log.seek(0)
                problem = log.read()
                (pytest.skip if "could not be fetched" in problem else pytest.fail)(problem)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="session")
def embedded_url(request):
    # Each module that imports a fixture gets its own copy of it, so the one process is kept on the session's config.
    stash = request.config.stash
    if _URL not in stash:
        server = ExitStack()
        request.config.add_cleanup(server.close)
        stash[_URL] = server.enter_context(embedded_server())
    return stash[_URL]


def write_tiny_model(folder, config_changes=None, seed=0):
    """A Llama of random weights that loads at once. It has 512 tokens of context, and its words are t0 to t31."""
    config = {
        "model_type": "llama",
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "vocab_size": 32,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 2,
    }
    words = {"type": "WordLevel", "vocab": {f"t{i}": i for i in range(32)}, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "config.json").write_text(json.dumps(config | (config_changes or {})))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")

    layer = {f"self_attn.{part}_proj": (8 if part in "kv" else 16, 16) for part in "qkvo"}
    layer |= {f"mlp.{part}_proj": (16, 16) for part in ("gate", "up", "down")}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes = {f"model.layers.{depth}.{name}": shape for depth in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (32, 16), "lm_head": (32, 16), "model.norm": (16,)}
    random = np.random.default_rng(seed)
    weights = {f"{name}.weight": random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    write_weights(folder / "model.safetensors", weights)
    return folder


def write_weights(path, weights):
    entries, data = {}, b""
    for name, weight in weights.items():
        span = [len(data), len(data) + 4 * weight.size]
        entries[name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": span}
        data += weight.astype("<f4").tobytes()
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
