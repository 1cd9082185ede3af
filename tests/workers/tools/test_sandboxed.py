import dataclasses
import os

import pytest

from envserver import ConfigError, Rollout
from envserver.workers.tools.server import View
from tests.support.engine import StandIn
from tests.support.rollouts import worker
from tests.support.runtimes import confining_runtimes, open_pool
from tests.support.tools import in_turn, mcp_agent, play, results

SOURCE = '''
import os, sys, time
from pathlib import Path
from envserver import Image, Improvise, State, Task, Taskset, TasksetConfig, Toolset, User, reward
from own_runtime_words import GREETING

class Config(TasksetConfig):
    fault: str = ""

class Riddle(Task):
    answer: str
    hint: str

class Tally(State):
    count: int = 0
    seen: set[int] = set()

class Kit(Toolset):
    placement = "runtime"

    def setup(self):
        if self.config.fault == "setup":
            print("opening the index")
            raise RuntimeError("the index is missing")

    def setup_task(self, task, rollout):
        self.task = task
        rollout.state.count += 100
        if self.config.fault == "answer":
            self.answer = task.answer

    def add(self, rollout):
        """Reads, waits and writes."""
        count = rollout.state.count
        time.sleep(0.002)
        rollout.state.count = count + 1
        rollout.state.seen.add(count)
        rollout.info["turns"] = rollout.turns

    def spoil(self, rollout):
        """Leaves the state invalid."""
        rollout.state.count += 1
        rollout.state.seen.add("x")

    def hang(self, rollout):
        """Never ends."""
        rollout.state.count += 1
        while True:
            time.sleep(0.01)

    def look(self):
        """Tells all that it has."""
        return [f"{GREETING} {vars(self.task)} {dict(os.environ)}", Image(b"xxx")]

    def pid(self):
        """Names its process."""
        return os.getpid()

    def exists(self, path: str):
        """Looks for a file."""
        return Path(path).exists()

    def die(self):
        """Ends the server."""
        print("out of cheese", file=sys.stderr)
        os._exit(7)

class Asker(User):
    def respond(self, rollout):
        rollout.state.count += 1000
        return {1: f"You said {rollout.reply}", 2: Improvise("Be curt.")}.get(rollout.turns)

class Riddles(Taskset[Riddle, Config]):
    state = Tally
    toolsets = (Kit,)

    def load_tasks(self):
        yield Riddle(prompt="Go.", hint="a fruit", answer=Path(__file__).with_name("answer.txt").read_text())

    def setup(self, task, rollout):
        rollout.state.count = 10

    @reward
    async def count(self, task, rollout):
        return rollout.state.count

class Talks(Riddles):
    toolsets = ()
    user = Asker
'''


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taskset")
    (folder / "answer.txt").write_text("pomegranate")
    (folder / "own_runtime_words.py").write_text("GREETING = 'hello'")
    (folder / "riddles.py").write_text(SOURCE)
    return folder / "riddles.py"


def test_a_runtime_is_lent_all_of_a_rollout_that_a_running_one_has():
    kept = {"info", "stop_condition", "_owner"}
    assert {field.name.replace("_record", "record") for field in dataclasses.fields(Rollout)} - kept == set(
        View.__struct_fields__
    )


async def test_the_state_stays_whole_across_the_process_boundary(file, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-sesame")
    calls = [("pid", {}), ("look", {}), ("spoil", {}), ("add", {"x": 1}), *[("add", {})] * 20]
    with StandIn(in_turn(calls)) as engine:
        async with worker(f"{file}:Riddles", engine.url) as run:
            outputs = await run(n=2, state_columns=["seen"])
    for output in outputs:
        assert (output.reward, output.state, output.info) == (130, {"seen": list(range(110, 130))}, {"turns": 1})
        _, look, spoil, wrong, *_ = results(output)
        assert "hello" in look and "a fruit" in look
        assert "pomegranate" not in look and "sesame" not in look
        assert "the state refused this update" in spoil
        assert "bad arguments" in wrong
        assert output.completion[-2]["content"][0]["image_url"]["url"].endswith("eHh4")
    pids = {int(results(output)[0]) for output in outputs}
    assert len(pids - {os.getpid()}) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_call_that_times_out_is_text_and_the_server_lives_on(file):
    options = {"tools": {"kit": {"timeout": 3}}}
    output = await play(f"{file}:Riddles", [("hang", {}), ("add", {})], taskset_options=options)
    assert (results(output), output.reward) == (["Error: hang did not finish in 3 s", ""], 111)


@confining_runtimes
async def test_it_runs_in_an_isolating_runtime_without_the_tasksets_data(file, case):
    async with open_pool(case):  # skips where there is none
        pass
    with case.options() as needed:
        options = {"tools": {"kit": {"runtime": {"name": case.name, **needed}}}}
        calls = [("add", {}), ("exists", {"path": str(file.with_name("answer.txt"))})]
        output = await play(f"{file}:Riddles", calls, taskset_options=options)
    assert (output.errors, results(output), output.reward) == ([], ["", "false"], 111)


async def test_a_server_that_cannot_start_shows_its_log(file):
    with pytest.raises(ConfigError, match=r"(?s)exited with code 1.*opening the index.*the index is missing"):
        await play(f"{file}:Riddles", taskset_options={"fault": "setup"})


async def test_reading_the_answer_there_fails_loudly(file):
    output = await play(f"{file}:Riddles", taskset_options={"fault": "answer"})
    assert (output.reward, output.error.type, output.error.stage) == (None, "ToolServerError", "setup")
    assert "no attribute 'answer'" in output.error.message


@pytest.mark.parametrize(
    "harness", ["default", mcp_agent(lambda client, episode: client.call_tool("die"))], ids=["default", "mcp"]
)
async def test_a_policy_that_kills_its_tool_server_is_still_scored(file, harness):
    output = await play(f"{file}:Riddles", [("die", {})], harness=harness)
    assert (output.error, output.is_completed) == (None, True)
    assert "out of cheese" not in str(output.completion)


async def test_a_user_may_have_a_runtime_and_still_improvise(file):
    script = in_turn("One.", "Two.")
    with StandIn(lambda body: "Hm." if body["messages"][0]["role"] == "system" else script(body)) as engine:
        async with worker(f"{file}:Talks", engine.url, {"user": {"placement": "runtime"}}) as run:
            [output] = await run()
    assert [message["content"] for message in output.completion] == ["One.", "You said One.", "Two.", "Hm.", "Done."]
    assert output.reward == 3010
