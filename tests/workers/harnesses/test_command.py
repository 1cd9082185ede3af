"""How a program's end becomes a reward or an error."""

import shlex
import sys

import psutil
import pytest

from envserver import ConfigError, Task
from tests.support.agents import Agent, assert_exact, run_errand
from tests.support.sample_taskset import SYSTEM_PROMPT, Errand, ErrandWithTools

_CALL = """import json, os, urllib.request
given = open(os.environ["PROMPT_FILE"]).read()
messages = json.loads(given) if given.startswith("[") else [{"role": "user", "content": given}]
url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"X-Api-Key": os.environ["ANTHROPIC_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(url, json.dumps({"messages": messages}).encode(), key))"""
CALL = shlex.join([sys.executable, "-IS", "-Xutf8", "-c", _CALL])
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]


class Pictured(Errand):
    def load_tasks(self):
        return [Task(prompt=PICTURE, system_prompt=SYSTEM_PROMPT)]


def program(command, **options):
    return Agent("command", lambda body: "Done.", lambda: {"command": command, **options})


@pytest.mark.parametrize(
    ("ending", "stop_condition"),
    [
        ("exit 0", "completed"),
        ("exit 7", "agent_gave_up"),
        ("kill -9 $$", "agent_killed"),
        ("kill -USR1 $$", "agent_killed"),
    ],
)
async def test_what_the_policy_may_have_caused_is_scored(ending, stop_condition):
    agent = program(f'{CALL}; echo "$WORD" > word.txt; {ending}', gave_up="7,8", env={"WORD": "marmalade"})
    output, calls = await run_errand(agent)
    assert_exact(output, calls)
    assert (output.reward, output.stop_condition) == (1.0, stop_condition)


@pytest.mark.parametrize(
    ("start", "code", "words"),
    [("true", 7, "code 7 before it called"), ("true", 0, "code 0 before it called")],
    ids=["early crash", "no call"],
)
async def test_a_crash_before_any_turn_is_an_error_with_the_logs_tail(start, code, words):
    agent = program(f'{start}; seq 100000; echo "bad key $OPENAI_API_KEY" >&2; exit {code}', gave_up=[7])
    output, _ = await run_errand(agent)
    assert (output.reward, output.error.type) == (None, "HarnessError")
    assert words in output.error.message
    assert output.error.message.endswith("100000\nbad key [secret]")


@pytest.mark.parametrize("ending", ["exit 3", "kill -ABRT $$"])
async def test_a_crash_after_a_turn_is_scored_and_keeps_the_logs_tail(ending):
    output, _ = await run_errand(program(f'{CALL}; echo "bad key $OPENAI_API_KEY" >&2; {ending}'))
    assert (output.reward, output.stop_condition) == (0.0, "agent_crashed")
    assert output.info["agent_crash"].endswith("bad key [secret]")


async def test_a_limit_ends_the_program_before_scoring(tmp_path):
    class Watching(Errand):
        async def finalize(self, task, rollout):
            rollout.info["alive"] = psutil.pid_exists(int((tmp_path / "pid").read_text()))

    agent = program(f"echo $$ > {tmp_path}/pid; while true; do {CALL}; done")
    output, calls = await run_errand(agent, Watching, limits={"max_turns": 2})
    assert_exact(output, calls)
    assert (output.reward, output.stop_condition, output.info) == (0.0, "max_turns", {"alive": False})


async def test_an_image_travels_as_messages_and_is_never_dropped_from_text():
    output, _ = await run_errand(program(CALL, prompt="messages"), Pictured)
    assert output.prompt == [{"role": "system", "content": SYSTEM_PROMPT}, *PICTURE]
    output, calls = await run_errand(program(CALL), Pictured)
    assert (output.reward, calls) == (None, [])
    assert "image" in output.error.message


async def test_tools_are_refused_unless_the_program_is_said_to_take_them():
    with pytest.raises(ConfigError, match="cannot call any"):
        await run_errand(program(CALL), ErrandWithTools)
