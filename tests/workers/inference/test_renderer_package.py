import re
import subprocess
import sys
from pathlib import Path

import pytest
import renderers
from hypothesis import given
from hypothesis import strategies as st
from renderers.base import RENDERER_REGISTRY, _populate_registry

from envserver.workers.inference import renderer_package
from envserver.workers.inference.ids import pack_ids
from envserver.workers.inference.tokenizer import Tokenizer
from tests.support.token_engine import write_tokenizer

_populate_registry()
LONG = "the <think> and </think> of <|im_end|> é\n" * 8
TOOLS = [{"type": "function", "function": {"name": "add", "description": LONG, "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": LONG}}}
OPENING = [{"role": "system", "content": LONG}, {"role": "user", "content": LONG}]
REPLY = {"role": "assistant", "content": "Look. " * 40, "reasoning_content": "Hm. " * 40, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "name": "add", "content": LONG}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Has each marker that a renderer names: in its source, or as a constant of its module."""
    source = "".join(file.read_text() for file in Path(renderers.__file__).parent.glob("*.py"))
    modules = [sys.modules[cls.__module__] for cls in RENDERER_REGISTRY.values()]
    texts = re.findall(r'"([^\s"{}]+)"', source) + [v for m in modules for v in vars(m).values() if type(v) is str]
    markers = {
        text for text in texts if re.fullmatch(r"[<〈][^\s<>]+[>〉]|\[e~\[|\]~!?b[][]|\[gMASK]|\uff5c\w+\uff5c", text)
    }
    for name in re.findall(r'_special_token\(\s*f?"([^"]+)"', source):
        markers.add("<\uff5c" + name.replace("{_US}", "\u2581") + "\uff5c>")
    return Tokenizer(str(write_tokenizer(tmp_path_factory.mktemp("markers"), markers=sorted(markers))), "")


# gpt-oss would download a vocabulary of its own.
@pytest.mark.parametrize("name", sorted(RENDERER_REGISTRY.keys() - {"default", "gpt-oss"}))
def test_a_renderer_gives_the_ids_that_it_gives_by_itself(tokenizer, name):
    config = renderers.config_from_name(name)
    theirs = renderers.create_renderer(tokenizer, config)
    ours = renderer_package.create(tokenizer, config)
    assert type(ours) is type(theirs)

    def render(renderer):
        whole = renderer.render_ids([*OPENING, REPLY, RESULT], tools=TOOLS, add_generation_prompt=True)
        prompt = theirs.render_ids(OPENING, tools=TOOLS, add_generation_prompt=True)
        sampled = theirs.render_ids([*OPENING, REPLY], tools=TOOLS)[len(prompt) :]
        bridged = renderer.bridge_to_next_turn(prompt, sampled, [RESULT], tools=TOOLS)
        return whole + (bridged.token_ids if bridged else [])

    assert renderer_package.pack_rendered(render(ours)) == pack_ids(render(theirs))


PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>", "<|im_start|>assistant\n", "<|endoftext|>"),
    *("\n" * 70, "So. ", "é" * 41, "word " * 20, f'{{"name": "add", "arguments": {{"a": "{"x" * 70}"}}}}'),
    f"\n<function=add>\n<parameter=a>\n{'x' * 70}\n</parameter>\n</function>\n",
]


@pytest.mark.parametrize("name", sorted(name for name in RENDERER_REGISTRY if name.startswith("qwen3")))
def test_a_reply_whose_long_runs_are_folded_is_parsed_the_same(tokenizer, name):
    config = renderers.config_from_name(name)
    theirs, ours = renderers.create_renderer(tokenizer, config), renderer_package.create(tokenizer, config)
    spelt_out = [token for letter in "</think><tool_call>" for token in tokenizer.encode(letter)]
    prompt = theirs.render_ids(OPENING, tools=TOOLS, add_generation_prompt=True)

    def read(renderer, ids, prompt_ids):
        parsed = renderer.parse_response(ids, tools=TOOLS, prompt_ids=prompt_ids)
        calls = [(call.name, call.arguments, call.status, call.raw) for call in parsed.tool_calls]
        return parsed.content, parsed.reasoning_content, calls

    @given(st.lists(st.sampled_from([*map(tokenizer.encode, PIECES), spelt_out]), max_size=10), st.booleans())
    def check(pieces, has_prompt):
        ids, prompt_ids = [token for piece in pieces for token in piece], prompt if has_prompt else []
        assert read(ours, ids, prompt_ids) == read(theirs, ids, prompt_ids)

    check()


def test_one_renderer_loads_alone_and_the_package_still_works_for_a_taskset(tmp_path):
    script = f"""
import sys
from envserver.workers.config import Choice
from envserver.workers.inference.formats import Format
from envserver.workers.inference.tokenizer import Tokenizer
Format(Tokenizer({str(write_tokenizer(tmp_path))!r}, ""), Choice(name="qwen3")).renderer({{}})
print(sorted({{"openai", "numpy", "jinja2", "huggingface_hub", "renderers.glm5"}} & set(sys.modules)))
from renderers import create_renderer
print(create_renderer.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "create_renderer"]
