"""The index, the figures and the messages, without a server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver._viewer import index as index_module
from envserver._viewer.conversation import BubblePart, bubbles, preview, threads
from envserver._viewer.index import Index, RunChanged
from envserver._viewer.overview import TableQuery, figures, table
from envserver._viewer.selection import Scope
from envserver._viewer.tokens import token_page
from tests.envserver.viewer.runs import branch, line


def indexed(folder, data):
    (folder / "results").write_bytes(data)
    return Index(folder / "results").caught_up()


def ids(index):
    return [rollout.rollout_id for rollout in index.read(index.entries)]


def test_a_file_may_be_cut_anywhere(tmp_path):
    data = line(0) + b"[]\n\n" + line(1).replace(b"\n", b"\r\n") + line(2)
    for cut in range(len(data)):
        index = indexed(tmp_path, data[:cut])
        with index.path.open("ab") as file:
            file.write(data[cut:])
        index = index.caught_up()
        assert (ids(index), index.entries["line"].tolist(), index.damaged) == (["r0", "r1", "r2"], [1, 4, 5], [2])


def test_damaged_rows_take_no_other_with_them(tmp_path):
    deep = line(1).replace(b'"info":{}', b'"info":{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    bad = [b"\xff\xfe\n", b"{}\n", line(1, reward="high"), line(1, example_id=2**63), line(1)[:-20] + b"\n", deep]
    index = indexed(tmp_path, b"".join([line(0), *bad, line(2)]))
    assert (ids(index), index.damaged) == (["r0", "r2"], [2, 3, 4, 5, 6, 7])


def test_a_large_file_is_read_in_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "_STEP_BYTES", 2 * len(line(0)))
    first = indexed(tmp_path, b"".join(map(line, range(3))))
    second = first.caught_up()
    assert (ids(first), first.loading) == (["r0", "r1"], True)
    assert (ids(second), second.loading) == (["r0", "r1", "r2"], False)


def test_a_rewritten_file_never_gives_the_wrong_rollout(tmp_path):
    index = indexed(tmp_path, line(0) + line(1))
    index.path.write_bytes(line(2) + line(3) + line(4))
    with pytest.raises(RunChanged):
        ids(index)
    assert ids(index.caught_up()) == ["r2", "r3", "r4"]


def test_tasks_weigh_the_same_and_no_reward_is_not_zero(tmp_path):
    rewards = {0: 1, 1: 1, 2: 1, 3: None, 4: 0}
    index = indexed(tmp_path, b"".join(line(number, reward=reward) for number, reward in rewards.items()))
    assert figures(index, Scope()).reward == 0.5


@given(st.lists(st.none() | st.floats(-1e300, 1e300), max_size=12))
def test_every_reward_is_in_one_bar(tmp_path, rewards):
    index = indexed(tmp_path, b"".join(line(number, reward=reward) for number, reward in enumerate(rewards)))
    bars = [bar for bar in table(index, TableQuery()).histogram.bars if bar.count]
    assert sum(bar.count for bar in bars) == len(rewards) - rewards.count(None)
    assert all(table(index, TableQuery(min=bar.least, max=bar.most)).matching == bar.count for bar in bars)


def test_threads():
    assert threads([-1, 0, 1, 0, 3, -1], 6) == [[0, 1, 2], [0, 3, 4], [5]]
    assert threads(None, 2) == threads([1, 0], 2) == threads([-1], 2) == [[0, 1]]


def test_odd_messages_lose_nothing():
    calls = [
        {"id": "a", "function": {"name": "add", "arguments": '{"n": 9007199254740993}'}},
        {"id": "b", "function": {"name": "cut", "arguments": '{"n": '}},
        7,
    ]
    content = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}, {"type": "audio"}]
    messages = [
        {"role": "assistant", "reasoning": "hm", "content": "So:", "tool_calls": calls, "refusal": "no"},
        {"role": "tool", "tool_call_id": "b", "content": content},
    ]
    first, second = bubbles(messages)
    assert first.parts[2:] == [
        BubblePart("call", name="add", arguments={"n": "9007199254740993"}),
        BubblePart("call", '{"n": ', "cut"),
        BubblePart("data", "7", "tool call"),
        BubblePart("data", "no", "refusal"),
    ]
    assert (second.name, [part.kind for part in second.parts]) == ("cut", ["data", "data"])
    assert preview(messages, "assistant") == "So: [add] [cut] [tool call] [refusal]"


class Bytes:
    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_span_tokens_and_pages(tmp_path, shift):
    text = "a" * shift + "😀" * 600 + "é!"
    tokens = list(text.encode())
    index = indexed(tmp_path, line(0, branches=[branch(tokens, [1] * len(tokens), [0] * len(tokens))]))
    (rollout,) = index.read(index.entries)
    texts = [piece for at in (0, 2000) for piece in token_page(rollout.branches[0], at, Bytes()).texts]
    assert ("".join(texts), len(texts), texts[-3:]) == (text, len(tokens), ["", "é", "!"])
