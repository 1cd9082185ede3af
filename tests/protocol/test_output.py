import pickle
import struct

import msgspec
import numpy

from envserver import Branch, RolloutOutput
from envserver.protocol.output import extend_branch


def branch():
    made = Branch()
    extend_branch(made, struct.pack("<2i", 7, 150_000), struct.pack("<i", 9), struct.pack("<f", -0.5))
    return made


def test_arrays_are_little_endian_bytes_on_the_wire():
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(branch())) == {
        "token_ids": b"\x07\0\0\0\xf0\x49\x02\0\x09\0\0\0",
        "loss_mask": b"\0\0\1",
        "logprobs": bytes(8) + b"\0\0\0\xbf",
    }


def test_numpy_copies_nothing_and_may_write():
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(branch()), type=Branch)
    for name, dtype, values in (
        ("token_ids", "int32", [7, 150_000, 9]),
        ("loss_mask", "uint8", [0, 0, 1]),
        ("logprobs", "float32", [0, 0, -0.5]),
    ):
        array = numpy.asarray(getattr(decoded, name))
        assert (array.dtype, array.tolist(), array.flags.writeable) == (dtype, values, True)
        assert numpy.shares_memory(array, numpy.asarray(getattr(decoded, name)))


def test_an_output_can_be_sent_to_another_process():
    output = RolloutOutput(rollout_id="g-0", group_id="g", example_id=0, task="a", branches=[branch()])
    assert pickle.loads(pickle.dumps(output)) == output
