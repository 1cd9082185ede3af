import re
from pathlib import Path

from envserver import Client
from tests.support.engine import Say, StandIn
from tests.support.server import Serve

MANUAL = Path(__file__).parents[2] / "docs" / "guide" / "multi-turn-tasks.md"


def policy(body):
    """Bisects with the manual's tool, or follows the glossary's references."""
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if body["tools"][0]["function"]["name"] == "look_up":
        last = body["messages"][-1]["content"]
        term = re.search(r"(?:code of|See) (\w+)", last)
        return Say(tool_calls=[("look_up", {"term": term[1]})]) if term else re.search(r"\d+", last)[0]
    low, high = 1, 100
    for result in results:
        middle = (low + high) // 2
        if result == "right":
            return str(middle)
        low, high = (middle + 1, high) if result == "too low" else (low, middle - 1)
    return Say(tool_calls=[("guess", {"number": (low + high) // 2})])


def test_the_manuals_taskset_is_served(tmp_path):
    (file := tmp_path / "guess.py").write_text(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    with (
        StandIn(policy) as engine,
        Serve("--taskset", file, "--inference-url", engine.url) as server,
        Client(server.address) as client,
    ):
        outputs = list(client.rollouts(range(100), state_columns=["count"]))
    assert sorted(output.state["count"] for output in outputs)[:7] == [1, 2, 2, 3, 3, 3, 3]
    assert all(output.reward == 0.95 ** output.state["count"] and len(output.branches) == 1 for output in outputs)


def test_the_operator_moves_a_toolset_with_one_flag():
    flags = "--taskset", "glossary", "--taskset.tools.glossary.runtime", "subprocess"
    with StandIn(policy) as engine, Serve(*flags, "--inference-url", engine.url) as server:
        programs = []

        def watching(body):
            programs.extend(" ".join(process.cmdline()) for process in server.descendants())
            return policy(body)

        engine.script = watching
        with Client(server.address) as client:
            [output] = client.rollouts([0], state_columns=["looked_up"])
    assert (output.reward, len(output.state["looked_up"])) == (1, 2)
    assert any("tools.server" in program for program in programs)
