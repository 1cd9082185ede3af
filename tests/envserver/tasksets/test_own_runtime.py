"""The built-in tools and users, each in a runtime of its own."""

import json
import shutil

import pytest

from envserver import ConfigError
from tests.support.tools import play

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture
def options(tmp_path):
    """`options(taskset, runtime)` places that taskset's tools or user."""

    def file(name, text):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    def placed(taskset, runtime):
        there = {"runtime": runtime}
        return {
            "glossary": {"tools": {"glossary": there}},
            "wikispeedia": {"tools": {"browser": there}, "data": file("links.tsv", "A\tB\n"), "distance": 1},
            "wiki-search": {
                "tools": {"wiki": there},
                "data": file("questions.csv", "question,answer\nWhat is a quill?,A pen\n"),
                "corpus": file("pages.jsonl", json.dumps({"title": "Quill", "content": "A pen"})),
            },
            "wordle": {"user": there, "data": file("words.txt", "crane")},
        }.get(taskset, {"user": there})

    return placed


@pytest.mark.parametrize(
    ("taskset", "runtime", "moves", "reward", "heard"),
    [
        ("wikispeedia", "subprocess", [[("click", {"link": "B"})]], 1, 'You are on "B"'),
        ("wiki-search", "subprocess", [[("read", {"page": "Quill"})], "Answer: a pen"], 1, "Sections:"),
        ("wordle", "subprocess", ["[crate]", "[crane]"], 1, "G G G X G"),
        ("textarena", "subprocess", ["[1]"], 0, "higher"),
        pytest.param("glossary", "sandbox", [[("look_up", {"term": "x"})]], 0, "no entry", marks=needs_bubblewrap),
        pytest.param("alphabet-sort", "sandbox", ["Ada"], 0, "alphabetical", marks=needs_bubblewrap),
        pytest.param("color-codeword", "sandbox", ["A"], 0, "data:image/png", marks=needs_bubblewrap),
    ],
)
async def test_it_plays_there(options, taskset, runtime, moves, reward, heard):
    output = await play(taskset, *moves, taskset_options=options(taskset, runtime))
    assert (output.error, output.reward) == (None, reward)
    assert heard in "".join(str(message["content"]) for message in output.prompt + output.completion)


@needs_bubblewrap
@pytest.mark.parametrize(
    ("taskset", "reason"),
    [
        ("wikispeedia", "cannot read .*links.tsv"),
        ("wiki-search", "pages.jsonl"),
        ("wordle", "needs the 'textarena' extra"),
        ("textarena", "needs the 'textarena' extra"),
    ],
)
async def test_a_sandbox_without_its_data_or_library_is_refused_at_start_up(options, taskset, reason):
    with pytest.raises(ConfigError, match=reason):
        await play(taskset, taskset_options=options(taskset, "sandbox"))
