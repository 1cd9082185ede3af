"""The real agent programs, in a sandbox that reaches only the proxy."""

import json
import shutil
import sys

import pytest

from envserver import ConfigError, Task, metric
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.bubblewrap.runtime import BubblewrapConfig, BubblewrapRuntime
from tests.support.agents import AGENTS, Agent, assert_exact, run_errand, shell_then
from tests.support.engine import Say
from tests.support.sample_taskset import PROMPT, SYSTEM_PROMPT, Errand, ErrandWithTools

pytestmark = pytest.mark.timeout(1200)  # an agent's first use installs it


@pytest.fixture(autouse=True)
def _needs_the_sandbox():
    try:
        BubblewrapRuntime.check(BubblewrapConfig(), Sandbox())
    except ConfigError as error:
        pytest.skip(str(error))


class ErrandWithAnswer(Errand):
    @metric
    async def answered(self, task, rollout):
        return rollout.reply == "wrote 42"


class SmallErrand(ErrandWithTools):
    def load_tasks(self):
        return [Task(prompt="Put the word in word.txt.")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "command" else pytest.mark.matrix) for name in AGENTS]
)
async def test_an_agent_finishes_a_task_with_exact_tokens(name):
    agent = AGENTS[name]
    taskset = ErrandWithTools if agent.takes_tools else ErrandWithAnswer
    output, calls = await run_errand(agent, taskset, runtime="sandbox")

    assert_exact(output, calls)
    assert (output.reward, output.stop_condition, len(output.branches)) == (1.0, "completed", 1)
    read = "\n".join(message["content"] for message in calls[-1].body["messages"])
    assert SYSTEM_PROMPT in read
    if agent.name == "rlm":  # its prompt and its answer are variables
        assert str(len(f"{SYSTEM_PROMPT}\n\n{PROMPT}")) in read
        assert output.metrics["answered"] == 1
    else:
        assert read.count(PROMPT) == 1


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "reply", "stop_condition"),
    [
        ("mini-swe-agent", "I call no tool.", "agent_gave_up"),
        ("rlm", "```repl\nimport sys; sys.exit(3)\n```", "agent_gave_up"),
        ("codex", Say("x" * 200), "max_tokens"),
    ],
)
async def test_an_agent_that_gives_up_on_the_model_is_scored(name, reply, stop_condition):
    output, calls = await run_errand(
        AGENTS[name], script=lambda body: reply, runtime="sandbox", sampling={"max_tokens": 100}
    )
    assert_exact(output, calls)
    assert (output.reward, output.stop_condition) == (0.0, stop_condition)


@pytest.mark.parametrize("name", ["mini-swe-agent", "terminus-2", "rlm"])
async def test_an_agent_without_mcp_is_refused_a_taskset_with_tools(name):
    with pytest.raises(ConfigError, match="cannot call any"):
        await run_errand(Agent(name, AGENTS[name].script), ErrandWithTools, runtime="sandbox")


async def test_kimi_code_is_started_as_its_manual_says(tmp_path):
    """With a stand-in for the program, which tells the model what it was given."""
    program = tmp_path / "kimi"
    program.write_text(
        f"""#!{sys.executable}
import json, os, sys, urllib.request
env, path = os.environ, next(word for word in sys.argv[2].split() if "/" in word).rstrip(".")
given = [sys.argv[1], open(path).read(), json.load(open(env["KIMI_CODE_HOME"] + "/mcp.json")), dict(env)]
body = json.dumps({{"messages": [{{"role": "user", "content": json.dumps(given)}}]}}).encode()
key = {{"Authorization": "Bearer " + env["KIMI_MODEL_API_KEY"]}}
urllib.request.urlopen(urllib.request.Request(env["KIMI_MODEL_BASE_URL"] + "/chat/completions", body, key))
"""
    )
    program.chmod(0o755)
    agent = Agent("kimi-code", lambda body: "Done.", lambda: {"program": str(program)})
    output, calls = await run_errand(agent, ErrandWithTools, runtime="subprocess")

    assert_exact(output, calls)
    flag, prompt, mcp, env = json.loads(output.prompt[0]["content"])
    assert (flag, prompt) == ("--prompt", f"{SYSTEM_PROMPT}\n\n{PROMPT}")
    assert mcp["mcpServers"]["task"] == {
        "url": env["KIMI_MODEL_BASE_URL"].replace("/v1", "/mcp"),
        "headers": {"Authorization": f"Bearer {env['KIMI_MODEL_API_KEY']}"},
    }
    assert env["KIMI_DISABLE_TELEMETRY"] == env["KIMI_CODE_NO_AUTO_UPDATE"] == "1"


@pytest.mark.live
async def test_the_real_kimi_code_finishes_a_task():
    if not shutil.which("kimi"):
        pytest.skip("kimi is not on PATH")
    output, calls = await run_errand(Agent("kimi-code", shell_then("Bash", "command")), SmallErrand)
    assert_exact(output, calls)
    assert output.reward == 1
