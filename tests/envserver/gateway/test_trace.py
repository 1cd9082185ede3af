from array import array

from envserver._verifiers.gateway.trace import delta
from envserver.protocol.output import Branch, RolloutOutput, RoutedExperts, Turn, Usage

USER, REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}


def nodes_of(**fields):
    output = RolloutOutput(rollout_id="r", group_id="g", example_id=0, task="t", reward=1.0, **fields)
    return delta(output, {}, "model", {})["nodes"]


def branch_of(length, experts=None):
    return Branch(bytearray(array("i", range(length))), bytearray(length), bytearray(4 * length), experts)


def test_ids_that_extend_a_branch_stay_on_its_chain_though_the_messages_forked():
    turns = [Turn("stop", Usage(), 1, 0, 2, 3), Turn("stop", Usage(), 3, 0, 4, 6)]
    nodes = nodes_of(
        prompt=[USER],
        completion=[REPLY, USER, REPLY],
        parents=[-1, 0, -1, 2],
        trajectory=turns,
        branches=[branch_of(6)],
    )
    assert [node["parent"] for node in nodes] == [None, 0, 1, 2]
    assert [node.get("token_ids") for node in nodes] == [None, [0, 1, 2], None, [3, 4, 5]]
    assert nodes[3]["mask"] == [False, True, True]


def test_each_token_gets_a_row_of_routed_experts():
    branch = branch_of(5, RoutedExperts(bytearray(b"aabbccdd"), "uint8", [4, 1, 2]))
    turns = [Turn("stop", Usage(), 1, 0, 1, 2), Turn("stop", Usage(), 3, 0, 3, 5)]
    nodes = nodes_of(prompt=[USER], completion=[REPLY, USER, REPLY], trajectory=turns, branches=[branch])
    rows = [(node["routed_experts"]["shape"], node["routed_experts"]["data"]) for node in nodes if node.get("sampled")]
    assert rows == [([2, 1, 2], b"aabb"), ([3, 1, 2], b"ccdddd")]
