"""A tiny Llama whose weights are set so that any engine that runs it gives known replies.

A prompt that holds one of the cues in `REPLIES` gets that reply. Any other gets digits without end, from a distribution
that depends on the whole prompt. So real samplers and tool parsers can be tested, at almost no cost for each token.
"""

import json
from itertools import pairwise

import numpy as np

from envserver.workers.inference.tokenizer import Tokenizer
from tests.support.embedded import write_weights
from tests.support.token_engine import MARKERS, write_tokenizer

CONTEXT = 512
DEFAULT_LENGTH = 5
"""The reply length in the model's generation_config.json, which must never apply."""
CALL = '\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n'
BAD_CALL = '\n{"name": "add", "arguments": {"a": 1,, }\n'
REPLIES = {
    "[ok]": ["O", "K", "."],
    "[split]": ["h", "e", "y"],  # the tokenizer has a token for "he"
    "[emoji]": list("🦜".encode()),
    "[special]": ["O", "<|endoftext|>", "."],
    "[call]": ["<tool_call>", CALL, "</tool_call>"],
    "[bad call]": ["<tool_call>", BAD_CALL, "</tool_call>"],
}
"""Each cue's tokens, as text or as ids. The end token follows them, and none may come twice in a reply."""
DIGITS = list(b"0123456789")
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}\n"
    "{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_WIDTH, _HEAD, _VOCABULARY = 128, 64, 288
# The hidden state's dimensions: a constant, the token's own cue, the prompt's cue, the token itself, and noise.
_CONSTANT, _OWN_CUE, _PROMPT_CUE, _TOKEN, _NOISE = 0, 1, 16, 32, slice(64, None)
_STILL = _HEAD // 2 - 1
"""The dimension of a head that the rotary embedding hardly turns."""


def write_cued_model(folder, seed=0):
    """Write the model in the hub's layout. Another seed gives the same replies to cues, and other odds of digits."""
    folder.mkdir(parents=True, exist_ok=True)
    markers = (*MARKERS, CALL, BAD_CALL, *REPLIES)
    write_tokenizer(folder, TEMPLATE, (*markers, *(f"[unused {i}]" for i in range(257 + len(markers), _VOCABULARY))))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(str(folder), "")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "vocab_size": _VOCABULARY,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    defaults = {"max_new_tokens": DEFAULT_LENGTH, "do_sample": True, "temperature": 0.1, "top_k": 1, "top_p": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": tokenizer.eos_token_id}))
    write_weights(folder / "model.safetensors", _weights(tokenizer, np.random.default_rng(seed)))
    return folder


def reply_ids(tokenizer, cue):
    """Return the ids that a cue brings, without the end token."""
    return [token if isinstance(token, int) else tokenizer.encode(token)[0] for token in REPLIES[cue]]


def _weights(tokenizer, random):
    embeddings, head = np.zeros((2, _VOCABULARY, _WIDTH))
    q, k, v, o, gate, up, down = np.zeros((7, _WIDTH, _WIDTH))
    for matrix, spread in ((embeddings, 0.3), (head, 0.3), (gate, 0.3), (up, 0.3)):
        matrix[:, _NOISE] = random.normal(0, spread, matrix[:, _NOISE].shape)
    for matrix, spread in ((q, 0.6), (k, 0.6), (v, 0.3), (o, 0.1)):  # the second head
        matrix[_NOISE, _NOISE] = random.normal(0, spread, (_HEAD, _HEAD))
    down[_NOISE] = random.normal(0, 0.03, down[_NOISE].shape)

    embeddings[:, _CONSTANT] = _WIDTH**0.5  # it outweighs the rest, so normalizing changes little
    head[:, _CONSTANT] = -30 / _WIDTH**0.5
    head[DIGITS, _CONSTANT] = 0
    q[_STILL, _CONSTANT] = 1
    dimensions = {}
    for index, cue in enumerate(REPLIES):
        # The first head attends to the cue, wherever it is, and copies it to every later token.
        embeddings[tokenizer.encode(cue)[0], _OWN_CUE + index] = 1
        k[_STILL, _OWN_CUE + index] = 30
        v[index, _OWN_CUE + index] = o[_PROMPT_CUE + index, index] = 1
        # A reply's first token then has a logit of 20, and the one that follows the current token has 40.
        reply = [*reply_ids(tokenizer, cue), tokenizer.eos_token_id]
        head[reply, _PROMPT_CUE + index] = 30
        head[reply[0], _PROMPT_CUE + index] = 50
        for token, following in pairwise(reply):
            dimension = dimensions.setdefault(token, _TOKEN + len(dimensions))
            embeddings[token, dimension], head[following, dimension] = 1, 40

    layer = {f"self_attn.{name}_proj": matrix for name, matrix in zip("qkvo", (q, k, v, o), strict=True)}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), np.ones(_WIDTH))
    weights = {f"model.layers.0.{name}": matrix for name, matrix in layer.items()}
    weights |= {"model.embed_tokens": embeddings, "lm_head": head, "model.norm": np.ones(_WIDTH)}
    return {f"{name}.weight": matrix for name, matrix in weights.items()}
