import dataclasses
import datetime
import decimal
import enum
import json
from pathlib import Path

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver.workers.serializable import to_serializable


class Model(pydantic.BaseModel):
    day: datetime.date


@dataclasses.dataclass
class Record:
    where: Path


class Colour(enum.StrEnum):
    RED = "red"


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Model(day="2020-01-02"), {"day": "2020-01-02"}),
        (Record(Path("a/b")), {"where": "a/b"}),
        (ValueError("bad"), "ValueError: bad"),
        ({"b", "a"}, ["a", "b"]),
        (2**64 - 1, 2**64 - 1),
        (10**5000, "1" + "0" * 5000),
        ("\ud83d!", "\\ud83d!"),
        (b"ok\xff", "ok\\xff"),
        (decimal.Decimal("0.10"), "0.10"),
        (float("nan"), "nan"),
        (Colour.RED, "red"),
        (numpy.arange(2), [0, 1]),
        (numpy.float32(0.5), 0.5),
        ({1: None, (2, 3): True}, {"1": None, "[2, 3]": True}),
        (object(), "<object object>"),
        ([1, Unprintable()], [1, "<unreadable Unprintable: RuntimeError>"]),
    ],
    ids=range(16),
)
def test_values(value, plain):
    assert to_serializable(value) == plain


def test_cycles_and_depth_are_cut():
    cycle, deep = {"kept": 1}, []
    cycle["self"] = cycle
    for _ in range(10_000):
        deep = [deep]
    assert to_serializable(cycle) == {"kept": 1, "self": "<cycle>"}
    assert "too deeply" in json.dumps(to_serializable(deep))


leaves = st.one_of(
    st.integers(),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.datetimes(),
    st.complex_numbers(),
)


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(leaves, inner), max_leaves=10))
def test_anything_becomes_the_same_data_in_msgpack_and_json(value):
    plain = to_serializable(value)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(plain)) == json.loads(msgspec.json.encode(plain)) == plain
