"""A request reads the same whatever came before it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver.workers.proxy.anthropic_messages import AnthropicMessages
from envserver.workers.proxy.conversation import Refusal
from envserver.workers.proxy.dialect import Caller
from envserver.workers.proxy.history import History
from envserver.workers.proxy.memory import Memory
from envserver.workers.proxy.openai_chat import OpenAIChat
from envserver.workers.proxy.openai_responses import OpenAIResponses

FIELDS = {OpenAIChat: "messages", AnthropicMessages: "messages", OpenAIResponses: "input"}
every_dialect = pytest.mark.parametrize("dialect", FIELDS)


def new_caller():
    return Caller("m", Memory(), History())


def read(dialect, body, caller):
    try:
        return dialect(body.encode(), caller).chat.messages
    except Refusal as refusal:
        return str(refusal)


def said(text, role="user"):
    return {"role": role, "content": text}


roles = st.sampled_from(["user", "assistant"] * 5 + ["nobody"])
items = st.builds(said, st.sampled_from(["a", "b", '"}],', "long " * 20, "long " * 20 + "er", "é\ud83d"]), roles)
layouts = st.sampled_from([{}] * 4 + [{"separators": (",", ":")}, {"indent": 1}])
steps = st.tuples(st.integers(0, 2), st.lists(items, max_size=3), layouts, st.sampled_from([*range(8)]))


@every_dialect
@given(st.lists(steps, min_size=2, max_size=6))
def test_a_request_reads_as_it_would_alone(dialect, steps):
    caller, field, history = new_caller(), FIELDS[dialect], []
    for dropped, added, layout, trick in steps:
        before, history = history, history[: max(0, len(history) - dropped)] + added
        body = json.dumps({field: history}, **layout)
        if trick == 0:  # the last request's items stand in another field
            body = json.dumps({"metadata": before, field: history}, **layout)
        elif trick == 1:  # or in a field that is given again
            body = f"{json.dumps({field: before}, **layout)[:-1]}, {body[1:]}"
        elif trick == 2:  # or after a new first item
            body = json.dumps({field: [said("first"), *before]}, **layout)
        elif trick == 3:
            body = body[:-2]
        assert read(dialect, body, caller) == read(dialect, body, new_caller())


@every_dialect
def test_the_start_that_two_requests_share_is_read_once(dialect):
    caller, field, start = new_caller(), FIELDS[dialect], [said("one " * 9), said("two " * 9, "assistant")]
    first = read(dialect, json.dumps({field: [*start, said("with a cache mark")]}), caller)
    second = read(dialect, json.dumps({"stream": True, field: [*start, said("without"), said("more")]}), caller)
    assert [message["content"] for message in second[2:]] == ["without", "more"]
    assert first[0]["content"] is second[0]["content"]


@every_dialect
def test_a_fault_is_placed_by_its_index_in_the_whole_list(dialect):
    caller, field = new_caller(), FIELDS[dialect]
    read(dialect, json.dumps({field: [said("a"), said("b")]}), caller)
    refusal = read(dialect, json.dumps({field: [said("a"), said("b"), said("c", "nobody")]}), caller)
    assert refusal.endswith(f"at `$.{field}[2].role`")
