"""Version 1 of the wire, byte for byte. Clients in other languages rest on these, so it may only gain fields."""

import copy
import struct
from typing import get_args

import msgspec
import pytest

from envserver.protocol import framing
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Endpoint, TasksetInfo
from envserver.protocol.output import Branch, RolloutError, RolloutOutput, RoutedExperts, Timing, Turn, Usage
from envserver.protocol.policy import PolicyState
from envserver.protocol.request import RunSpec, Sampling
from envserver.protocol.status import RunningRollout, Status, Totals, Vitals, WorkerStatus

ERROR = RolloutError("WorkerLost", "gone", "delivery")
INFO = wire.ServerInfo(
    1, {"t": TasksetInfo(9, True, "h", "r", "f")}, Endpoint("m", True, True, 64, "vllm", "b", "k"), 32
)
TOTALS = Totals(1, 2, 0.5, 3, 4, {"E": 5}, {"score": 0.25})
STATUS = Status(
    state="serving",
    policy=PolicyState(1, 2, True),
    uptime=0.5,
    clients=1,
    queued=2,
    running=3,
    undelivered=4,
    requeued=5,
    workers_lost=6,
    workers=[WorkerStatus("w", 1, 2, Vitals(0.5, 0.25, 8.0, 3, False, True))],
    tasksets={"t": TOTALS},
    recent=Totals(),
    recent_seconds=30.0,
    bottleneck="trainer",
    diagnosis="d",
)
SPEC = RunSpec("m", Sampling(0.5, 0.75, 4, 0.125, 1.5, 0.25, -0.25, 16, 3, ["x"], {"k": 1}), ["c"], 2, {"prompt": "é"})
BRANCH = Branch(
    bytearray(struct.pack("<3i", 1, 258, 70000)),
    bytearray([0, 1, 1]),
    bytearray(struct.pack("<3f", 0, -0.5, -2)),
    RoutedExperts(bytearray([7, 8]), "|u1", [2, 1, 1]),
    [(3, 1, 2), (4, 2, 3)],
)
ROLLOUT = RolloutOutput(
    rollout_id="g-4",
    group_id="g",
    example_id=7,
    task="t",
    attempt=2,
    policy_version=3,
    prompt=[{"role": "user", "content": "q"}],
    completion=[{"role": "assistant", "content": "a"}],
    parents=[-1, 0],
    reward=0.0,
    metrics={"m": 0.5},
    timing=Timing(1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0),
    is_completed=True,
    is_truncated=True,
    stop_condition="max_tokens",
    branches=[BRANCH],
    trajectory=[Turn("length", Usage(1, 2), 1, 0, 1, 3)],
    answer=18,
    info={"i": 1},
    state={"c": None},
    oai_tools=[{"type": "function"}],
)
UNSCORED = RolloutOutput(rollout_id="g-5", group_id="g", example_id=7, task="t", errors=[ERROR])

FROM_CLIENT = [
    (wire.GetInfo(), "9181a474797065a7676574696e666f"),
    (wire.GetStatus(), "9181a474797065a9676574737461747573"),
    (
        wire.Run(0, "t", 7, "g"),
        "9185a474797065a372756ea2696400a77461736b736574a174aa6578616d706c655f696407a567726f7570a167",
    ),
    (
        wire.Run(1, "t", -7, "g", 2, 4, 10, True, "f"),
        "918aa474797065a372756ea2696401a77461736b736574a174aa6578616d706c655f6964f9a567726f7570a167a16e02a5666972"
        "737404a87072696f726974790aa6696e6c696e65c3ab66696e6765727072696e74a166",
    ),
    (wire.Ack([1, 300]), "9182a474797065a361636ba36964739201cd012c"),
    (wire.Cancel([2]), "9182a474797065a663616e63656ca36964739102"),
    (wire.Ping(), "9181a474797065a470696e67"),
    (
        wire.Ping([1, 2], 3, 2**52, 5),
        "9185a474797065a470696e67a46f70656e920102a76e6578745f696403a565706f6368cf0010000000000000a47365656e05",
    ),
    (wire.SetPolicy(1), "9182a474797065a9736574706f6c696379a87265766973696f6e01"),
    (
        wire.SetPolicy(2, 0, True, True),
        "9185a474797065a9736574706f6c696379a87265766973696f6e02a776657273696f6e00a6706175736564c3a5647261696ec3",
    ),
    (wire.GetRunning("g-0"), "9182a474797065aa67657472756e6e696e67a7726f6c6c6f7574a3672d30"),
]
TO_CLIENT = [
    (
        wire.RunningReply([RunningRollout("g-0", "t", 1, stage="run")]),
        "9182a474797065ac72756e6e696e677265706c79a8726f6c6c6f7574739184a26964a3672d30a77461736b736574a174aa65"
        "78616d706c655f696401a57374616765a372756e",
    ),
    (wire.InfoReply(), "9181a474797065a9696e666f7265706c79"),
    (
        wire.InfoReply(INFO),
        "9182a474797065a9696e666f7265706c79a4696e666f84a776657273696f6e01a87461736b7365747381a17485a473697a6509ad"
        "73636f7265735f67726f757073c3a76861726e657373a168a772756e74696d65a172ab66696e6765727072696e74a166a8656e64"
        "706f696e7487a56d6f64656ca16da9746f6b656e5f696473c3a8657874656e646564c3ad6d61785f6d6f64656c5f6c656e40a665"
        "6e67696e65a4766c6c6daa626173655f6d6f64656ca162a9746f6b656e697a6572a16bad6d61785f696e5f666c6967687420",
    ),
    (
        wire.StatusReply(STATUS),
        "9182a474797065ab7374617475737265706c79a67374617475738fa57374617465a773657276696e67a6706f6c69637984a87265"
        "766973696f6e01a776657273696f6e02a6706175736564c3a473616c74a0"
        "a6757074696d65cb3fe0000000000000a7636c69656e747301a67175"
        "6575656402a772756e6e696e6703ab756e64656c69766572656404a8726571756575656405ac776f726b6572735f6c6f737406a7"
        "776f726b6572739184a46e616d65a177a772756e6e696e6701a8636170616369747902a6766974616c7386a86c6f6f705f6c6167"
        "cb3fe0000000000000a3637075cb3fd0000000000000a96d656d6f72795f6d62cb4020000000000000ab6d6f64656c5f63616c6c"
        "7303a6706175736564c2a76c656176696e67c3a87461736b7365747381a17487a8726f6c6c6f75747301a673636f72656402aa72"
        "65776172645f73756dcb3fe0000000000000a97472756e636174656403ae73616d706c65645f746f6b656e7304a66572726f7273"
        "81a14505a77365636f6e647381a573636f7265cb3fd0000000000000a6726563656e7487a8726f6c6c6f75747300a673636f7265"
        "6400aa7265776172645f73756dcb0000000000000000a97472756e636174656400ae73616d706c65645f746f6b656e7300a66572"
        "726f727380a77365636f6e647380ae726563656e745f7365636f6e6473cb403e000000000000aa626f74746c656e65636ba77472"
        "61696e6572a9646961676e6f736973a164",
    ),
    (wire.Result(1), "9182a474797065a6726573756c74a2696401"),
    (
        wire.Failed(1, 3, ERROR),
        "9184a474797065a66661696c6564a2696401a7617474656d707403a56572726f7283a474797065aa576f726b65724c6f7374a76d"
        "657373616765a4676f6e65a57374616765a864656c6976657279",
    ),
    (wire.Refused("version", "no"), "9183a474797065a772656675736564a4636f6465a776657273696f6ea76d657373616765a26e6f"),
    (wire.Refused("busy", "no", 0), "9184a474797065a772656675736564a4636f6465a462757379a76d657373616765a26e6fa2696400"),
    (
        wire.Pong(2**52, 5, 256),
        "9184a474797065a4706f6e67a565706f6368cf0010000000000000a46d61726b05a86361706163697479cd0100",
    ),
    (
        wire.Pong(2**52, 6, 0, [1], 3),
        "9186a474797065a4706f6e67a565706f6368cf0010000000000000a46d61726b06a8636170616369747900a76d697373696e6791"
        "01ae706f6c6963795f76657273696f6e03",
    ),
    (wire.PolicySet(2), "9182a474797065a9706f6c696379736574a87265766973696f6e02"),
]
BRANCH.reward = None  # a worker does not send it
PAYLOADS = [
    (RunSpec, RunSpec(), "80"),
    (
        RunSpec,
        SPEC,
        "85a56d6f64656ca16da873616d706c696e678bab74656d7065726174757265cb3fe0000000000000a5746f705f70cb3fe8000000"
        "000000a5746f705f6b04a56d696e5f70cb3fc0000000000000b272657065746974696f6e5f70656e616c7479cb3ff80000000000"
        "00b070726573656e63655f70656e616c7479cb3fd0000000000000b16672657175656e63795f70656e616c7479cbbfd000000000"
        "0000aa6d61785f746f6b656e7310a47365656403a473746f7091a178aa65787472615f626f647981a16b01ad73746174655f636f"
        "6c756d6e7391a163ad6d61785f7374616c656e65737302a47461736b81a670726f6d7074a2c3a9",
    ),
    (
        list[RolloutOutput],
        [ROLLOUT, UNSCORED],
        "92de0015aa726f6c6c6f75745f6964a3672d34a867726f75705f6964a167aa6578616d706c655f696407a47461736ba174a76174"
        "74656d707402ae706f6c6963795f76657273696f6e03a670726f6d70749182a4726f6c65a475736572a7636f6e74656e74a171aa"
        "636f6d706c6574696f6e9182a4726f6c65a9617373697374616e74a7636f6e74656e74a161a7706172656e747392ff00a6726577"
        "617264cb0000000000000000a76d65747269637381a16dcb3fe0000000000000a674696d696e6787a57374617274cb3ff0000000"
        "000000a57365747570cb4000000000000000a372756ecb4008000000000000a56d6f64656ccb4010000000000000a866696e616c"
        "697a65cb4014000000000000a573636f7265cb4018000000000000a5746f74616ccb401c000000000000ac69735f636f6d706c65"
        "746564c3ac69735f7472756e6361746564c3ae73746f705f636f6e646974696f6eaa6d61785f746f6b656e73a86272616e636865"
        "739185a9746f6b656e5f696473c40c010000000201000070110100a96c6f73735f6d61736bc403000101a86c6f6770726f6273c4"
        "0c00000000000000bf000000c0ae726f757465645f6578706572747383a464617461c4020708a56474797065a37c7531a5736861"
        "706593020101ad76657273696f6e5f7370616e73929303010293040203aa7472616a6563746f72799186ad66696e6973685f7265"
        "61736f6ea66c656e677468a5757361676582ad70726f6d70745f746f6b656e7301b1636f6d706c6574696f6e5f746f6b656e7302"
        "a76d65737361676501a66272616e636800a5737461727401a3656e6403a6616e7377657212a4696e666f81a16901a57374617465"
        "81a163c0a96f61695f746f6f6c739181a474797065a866756e6374696f6ede0006aa726f6c6c6f75745f6964a3672d35a867726f"
        "75705f6964a167aa6578616d706c655f696407a47461736ba174a674696d696e6787a57374617274cb0000000000000000a57365"
        "747570cb0000000000000000a372756ecb0000000000000000a56d6f64656ccb0000000000000000a866696e616c697a65cb0000"
        "000000000000a573636f7265cb0000000000000000a5746f74616ccb0000000000000000a66572726f72739183a474797065aa57"
        "6f726b65724c6f7374a76d657373616765a4676f6e65a57374616765a864656c6976657279",
    ),
]
HEADERS = [(wire.FromClient, *case) for case in FROM_CLIENT] + [(wire.ToClient, *case) for case in TO_CLIENT]


def pinned_part(sent, pinned):
    """Drops the fields that a message has gained since it was pinned."""
    if isinstance(sent, dict):
        return {name: pinned_part(value, pinned[name]) for name, value in sent.items() if name in pinned}
    if isinstance(sent, list):
        return [pinned_part(*pair) for pair in zip(sent, pinned, strict=True)]
    return sent


@pytest.mark.parametrize(("accepted", "message", "header"), HEADERS, ids=[type(case[1]).__name__ for case in HEADERS])
def test_a_message(accepted, message, header):
    payloads = [b"payload"] if isinstance(message, wire.Run | wire.Result) else []
    letter, frames = (message, b"".join(payloads)), [b"envserver/1", bytes.fromhex(header), *payloads]
    [[version, sent, *sent_payloads]] = framing.pack([letter])
    pinned = msgspec.msgpack.decode(frames[1])
    assert [version, framing.encode(pinned_part(msgspec.msgpack.decode(sent), pinned)), *sent_payloads] == frames
    assert framing.Unpacker(accepted)(frames) == [letter]


@pytest.mark.parametrize(("kind", "value", "payload"), PAYLOADS, ids=["least request", "full request", "rollouts"])
def test_a_payload(kind, value, payload):
    assert framing.encode(value).hex() == payload
    # A copy, since making an output fills in its branches' rewards, as decoding one does.
    assert msgspec.msgpack.decode(bytes.fromhex(payload), type=kind) == copy.deepcopy(value)


def test_every_message_is_pinned():
    assert {type(message) for _, message, _ in HEADERS} == {*get_args(wire.FromClient), *get_args(wire.ToClient)}


def test_the_pinned_arrays_read_as_numbers():
    [branch] = msgspec.msgpack.decode(bytes.fromhex(PAYLOADS[-1][2]), type=list[RolloutOutput])[0].branches
    arrays = branch.token_ids, branch.loss_mask, branch.logprobs, branch.policy_versions
    assert [*map(list, arrays)] == [[1, 258, 70000], [0, 1, 1], [0, -0.5, -2], [0, 3, 4]]


def test_what_an_absent_sampling_value_means():
    assert msgspec.structs.astuple(Sampling()) == (1, 1, -1, 0, 1, 0, 0, None, None, None, {}, 0, False, None)
