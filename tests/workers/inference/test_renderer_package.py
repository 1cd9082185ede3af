import re
import subprocess
import sys
from pathlib import Path

import pytest
import renderers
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
