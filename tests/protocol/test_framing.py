import contextlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver.protocol import framing
from envserver.protocol import messages as wire
from envserver.protocol.errors import RequestError

unpack = framing.Unpacker(wire.FromClient)

ids = st.integers(0, 2**62)
runs = st.builds(wire.Run, ids, st.text(max_size=20), ids, st.text(max_size=20), n=ids, inline=st.booleans())
letters = st.lists(
    st.tuples(runs, st.binary())
    | st.tuples(st.builds(wire.Ack, st.lists(ids)) | st.builds(wire.Ping, st.lists(ids), ids), st.just(b"")),
    min_size=1,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(letters)
def test_letters_survive_the_wire(letters):
    assert [letter for frames in framing.pack(letters) for letter in unpack(frames)] == letters


def test_a_long_batch_is_split_in_order():
    letters = [(wire.Run(number, "a", 0, "g"), b"%d" % number) for number in range(1000)]
    envelopes = list(framing.pack(letters))
    assert len(envelopes) > 1
    assert [letter for frames in envelopes for letter in unpack(frames)] == letters


@given(letters, st.data())
def test_a_damaged_header_is_read_or_refused_and_never_crashes(letters, data):
    magic, header, *payloads = next(framing.pack(letters))
    start = data.draw(st.integers(0, len(header)))
    damaged = header[:start] + data.draw(st.binary(max_size=4)) + header[start + data.draw(st.integers(0, 4)) :]
    with contextlib.suppress(RequestError):
        read = unpack([magic, damaged, *payloads])
        assert all(isinstance(message, wire.FromClient) for message, _ in read)


@given(st.sampled_from(wire.Run.__struct_fields__), values)
def test_a_field_of_the_wrong_type_is_refused_by_name(field, value):
    message = msgspec.to_builtins(wire.Run(1, "a", 2, "g")) | {field: value}
    try:
        [(run, _)] = unpack([framing.MAGIC, framing.encode([message]), b""])
    except RequestError as error:
        assert error.code == "malformed"
        assert field in error.message
    else:
        assert getattr(run, field) == (tuple(value) if field == "reads" else value)


@given(st.lists(st.binary(), max_size=4))
def test_noise_is_refused(frames):
    with pytest.raises(RequestError):
        unpack(frames)


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([b"envserver/2", b"\x90"], "version"),
        ([b"envserver/\xff"], "version"),
        ([framing.MAGIC], "malformed"),
        ([framing.MAGIC, framing.encode([wire.Run(1, "a", 2, "g")])], "malformed"),
        ([framing.MAGIC, framing.encode([wire.GetInfo()]), b"stray"], "malformed"),
        ([framing.MAGIC, framing.encode([wire.Hello()])], "malformed"),
        ([framing.MAGIC, framing.encode([wire.Run(1, "XX", 2, "g")]).replace(b"XX", b"\xff\xfe"), b""], "malformed"),
        ([framing.MAGIC, b"\x91\x82\xa1x" + b"\x91" * 100_000 + b"\x00\xa4type\xa7getinfo"], "too_deep"),
        ([framing.MAGIC, b"\xdd\xff\xff\xff\xff"], "malformed"),
    ],
    ids=range(9),
)
def test_refusal_codes(frames, code):
    with pytest.raises(RequestError) as raised:
        unpack(frames)
    assert raised.value.code == code


def test_nesting_is_limited_even_in_a_cycle():
    nested = 1
    for _ in range(wire.MAX_NESTING):
        nested = [nested]
    framing.check_nesting(nested, "task")
    cycle = []
    cycle += [cycle, cycle]
    for value in ({"one more": nested}, cycle):
        with pytest.raises(RequestError, match="64 levels"):
            framing.check_nesting(value, "task")
