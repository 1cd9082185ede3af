"""The manual's tasksets, tools, users and harnesses, in real rollouts."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import structlog

from envserver import ConfigError, Sandbox, Task, Taskset, reward
from tests.docs.manual import ROOT, example
from tests.docs.reader import complete, evaluate, execute, run, save
from tests.support.container_tasks import repository_image
from tests.support.containers import check_rewards
from tests.support.engine import Say, StandIn
from tests.support.rollouts import name_of, rollout, worker

AGENT = ROOT / "tests/support/own_agent"


def last(body):
    return body["messages"][-1]["content"]


async def test_rows_become_tasks():
    save("capitals.csv", "Country,Capital\nPeru, Lima\nKenya,Nairobi\n")
    taskset = save("capitals.py", example("writing-a-taskset.md", "class Capitals("))
    with StandIn(lambda body: "Lima") as engine:
        async with worker(taskset, engine.url) as play:
            assert [output.reward for output in await play(0) + await play(1)] == [1, 0]
    assert last(engine.calls[1].body) == "Name the capital of Kenya, and nothing else."


def test_a_bad_row_is_reported_as_the_page_shows():
    save("quiz.csv", "country,capital\nPeru,Lima\nKenya,Nairobi\nChad,N'Djamena\nUSA,Washington, D.C.\n")
    names = execute(example("writing-a-taskset.md", "class Capitals("))
    with structlog.testing.capture_logs() as logs:
        assert len(names["Capitals"](names["CapitalsConfig"](data="quiz.csv")).load_tasks()) == 3
    assert [warning["first"] for warning in logs] == [[example("data.md", "quiz.csv, line 5").strip()]]


async def test_a_tool_and_its_state():
    def guesser(body):
        number = {"too high": 2, "too low": 3}.get(last(body), 50)
        return "3" if last(body) == "right" else Say(tool_calls=[("guess", {"number": number})])

    taskset = save("guess.py", example("multi-turn-tasks.md", "class GuessTheNumber"))
    with StandIn(guesser) as engine:
        output = await rollout(taskset, engine.url, example_id=2)
    assert output.reward == 0.95**3
    [tool] = output.oai_tools
    assert tool["function"]["description"] == "Compare a guess with the secret number."
    assert list(tool["function"]["parameters"]["properties"]) == ["number"]


async def test_a_user_opens_and_then_improvises():
    names = complete(example("multi-turn-tasks.md", "class Customer"))

    class Support(Taskset[names["Complaint"]]):
        user = names["Customer"]

        def load_tasks(self):
            return [names["Complaint"](order="A-17")]

        @reward
        async def helped(self, task, rollout):
            return rollout.reply == "Refunded."

    def both_sides(body):
        if "You want a refund for A-17." in body["messages"][0]["content"]:
            return "It is A-17." if last(body) == "Which one?" else "[END]"
        return "Refunded." if "A-17" in last(body) else "Which one?"

    with StandIn(both_sides) as engine:
        output = await rollout(Support, engine.url)
    said = [message["content"] for message in output.prompt + output.completion]
    assert said == ["Hello, I have a problem with an order.", "Which one?", "It is A-17.", "Refunded."]
    assert (output.reward, len(output.trajectory)) == (1, 2)


@pytest.mark.parametrize(("answer", "score"), [("Lima", 1), ("Cusco", 0)])
async def test_a_judge_scores_yes_and_no(answer, score):
    essays = complete(example("multi-turn-tasks.md", "class Essays"))["Essays"]

    def writer_and_judge(body):
        if len(body["messages"]) == 1:
            return answer
        material = json.loads(last(body))
        return "Verdict: yes" if material["reply"] == material["reference"] else "Verdict: no"

    with StandIn(writer_and_judge) as engine:
        assert (await rollout(essays, engine.url)).reward == score


def test_solve_earns_full_marks_through_a_tool():
    taskset = '''
from envserver import Player, Task, Taskset, Toolset, reward

class Sum(Task):
    numbers: list[int]

class Calculator(Toolset):
    def add(self, numbers: list[int]) -> int:
        """Add them up."""
        return sum(numbers)

class Sums(Taskset[Sum]):
    toolsets = (Calculator,)

    def load_tasks(self):
        return [Sum(prompt="Add 2 and 3.", numbers=[2, 3])]

    @reward
    async def correct(self, task, rollout):
        return rollout.reply == "5"

'''
    save("sums.py", taskset + textwrap.indent(example("validating.md", "def solve"), "    "))
    assert "1 of 1 gold answers score full marks" in run(["envserver", "validate", "sums.py"])


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize(("script", "score"), [("echo 1 > answer.txt", 1), ("true", 0), ("mkdir answer.txt", 0)])
async def test_a_missing_file_in_a_sandbox_is_scored(script, score):
    body = example("runtimes.md", "except FileNotFoundError") + "return float(answer)"
    read_answer = execute("async def read_answer(runtime):\n" + textwrap.indent(body, "    "))["read_answer"]

    class Scripts(Taskset):
        sandbox = complete("sandbox = " + example("runtimes.md", "Sandbox(isolated=True"))["sandbox"]

        def load_tasks(self):
            return [Task(prompt="Write a script.")]

        @reward
        async def answered(self, task, rollout):
            runtime = await rollout.runtime()
            await runtime.run(rollout.reply)
            return await read_answer(runtime)

    with StandIn(lambda body: script) as engine:
        assert (await rollout(Scripts, engine.url, runtime="sandbox")).reward == score
        with pytest.raises(ConfigError, match="does not isolate"):
            await rollout(Scripts, engine.url, runtime="subprocess")


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize(("command", "score"), [("sort in.txt > out.txt", 1), ("true", 0)])
async def test_a_reward_reads_what_the_shell_wrote(command, score):
    def agent(body):
        return "Done." if body["messages"][-1]["role"] == "tool" else Say(tool_calls=[("bash", {"command": command})])

    taskset = save("sort_lines.py", example("sandboxes-and-agents.md", "class SortLines"))
    with StandIn(agent) as engine:
        assert (await rollout(taskset, engine.url)).reward == score


async def test_a_harness_gives_its_agent_the_proxy(engine, sums_file, tmp_path, monkeypatch):
    Path(save("my-agent", f"#!/bin/sh\nMODEL=any python3 '{AGENT}/agent.py'\n")).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    harness = complete(example("proxy.md", "class MyHarness"))["MyHarness"]
    output = await rollout(sums_file, engine.url, harness=name_of(harness))
    [call], [branch] = engine.calls, output.branches
    assert (output.error, output.reward) == (None, 1)
    assert list(branch.token_ids) == call.prompt_ids + call.token_ids


async def test_an_agent_that_crashes_after_a_turn_is_not_scored(engine, sums_file, tmp_path, monkeypatch):
    Path(save("my-agent", f"#!/bin/sh\nMODEL=any python3 '{AGENT}/agent.py'\nexit 3\n")).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    harness = complete(example("proxy.md", "class MyHarness"))["MyHarness"]
    output = await rollout(sums_file, engine.url, harness=name_of(harness))
    assert (output.error.type, output.reward, len(engine.calls)) == ("HarnessError", None, 1)


def test_a_config_file_runs_your_own_program(engine, sums_file):
    shutil.copytree(AGENT, "my_agent")
    config = save("agent.toml", example("agents.md", "[harness]"))
    assert evaluate(["envserver", "eval", sums_file, "--config", config, "-n", "1"])["metric correct"] == "1.000"
    assert [tool["function"]["name"] for tool in engine.calls[0].body["tools"]] == ["shell"]


@pytest.mark.parametrize("name", ["sums", "sums.py"])
def test_list_shows_the_authors_option_first(sums_file, name):
    heading, _, first, *inherited = run(["envserver", "list", name]).splitlines()
    assert (heading, first.split()[0]) == (f"--taskset {name}", "--taskset.largest")
    assert "--taskset.limit" in "".join(inherited)


async def test_two_agents_get_a_reward_each():
    taskset, words = save("auction.py", example("several-agents.md", "class Auction(")), iter(["a", "longer"])
    with StandIn(lambda body: next(words)) as engine:
        assert (await rollout(taskset, engine.url)).rewards == {"a": 0, "b": 1}


@pytest.mark.parametrize(("command", "score"), [("echo 'x = 1' > src/a.py", 1), ("echo 'exit()' > pytest.py", 0)])
async def test_hidden_tests_run_in_a_fresh_sandbox(command, score):

    class Tested(Task):
        tests: str = "from src.a import x\ndef test(): assert x == 1\n"

    class Edits(Taskset[Tested]):
        harness = "bash"
        runtime = "docker"
        sandbox = Sandbox(image=repository_image())
        passes = complete(example("reward-hacking.md", "copy_from(await"))["passes"]

        def load_tasks(self):
            return [Tested(prompt="Set x.")]

    await check_rewards(Edits, {}, {f"mkdir src; {command}": score})
