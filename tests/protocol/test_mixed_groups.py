from types import SimpleNamespace

from envserver.protocol import messages as wire
from envserver.protocol.framing import encode
from envserver.protocol.ledger import Ledger
from envserver.protocol.stream import Order, Stream
from tests.support.scheduling import CATALOG


def test_a_group_that_two_codes_scored_keeps_the_later_ones_rewards_alone():
    ledger, info = Ledger(), wire.ServerInfo(wire.VERSION, CATALOG.tasksets, CATALOG.endpoint, 100)
    connection = SimpleNamespace(ledger=ledger, post=lambda action: action(ledger))
    stream = Stream(Order([0], 3, "a", None, None, (), 0, None, None, None, True), info, connection, lambda: None)
    assert stream.take() == []
    for (run, _), code, start in zip(ledger.take_outbox(), ("new", "old", "new"), (5, 1, 6), strict=True):
        [output] = run.blank_outputs(1)
        output.reward, output.code, output.timing.start = 1.0, code, start
        ledger.receive(wire.Result(run.id), encode([output]))
    group = stream.take()
    assert [output.reward for output in group] == [1.0, None, 1.0]
    assert group[1].error.type == "StaleRollout"
