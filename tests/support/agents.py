"""Scripts that lead each real agent program through one short task, and the check that its tokens are exact.

output, calls = await run_errand(agent, runtime="sandbox")
"""

import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.engine import Say, StandIn
from tests.support.rollouts import rollout
from tests.support.sample_taskset import WORD, Errand


def _steps(*replies):
    def script(body):
        return replies[min(sum(message["role"] == "assistant" for message in body["messages"]), len(replies) - 1)]

    return script


def shell_then(tool, argument, ending="Done."):
    """For an agent with a shell tool. If it also offers the oracle, the word is whatever that answers."""

    def script(body):
        names = [offered["function"]["name"] for offered in body["tools"]]
        oracle = next((name for name in names if name.endswith("the_word")), None)
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        if oracle and not results:
            return Say("\n\n", [(oracle, {"language": "English"})], "I should ask.")
        if len(results) > bool(oracle):
            return ending
        word = WORD if not oracle or WORD in results[0] else "unheard"
        return Say("Writing it.", [(tool, f'{{ "{argument}":"echo {word} > word.txt" }}')], "Now the file.")

    return script


def _keys(*keystrokes, done=False):
    commands = [{"keystrokes": keys, "duration": 0.2} for keys in keystrokes]
    return Say(json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": done}), reasoning="Hm.")


def _terminus(body):
    if not any("wrote 42" in message["content"] for message in body["messages"]):
        return _keys(f"echo {WORD} > word.txt && echo wrote $((6*7))\n") if len(body["messages"]) == 1 else _keys("")
    return _keys(done=True)


def _repl(code):
    return f"```repl\n{code}\n```"


@functools.cache
def _python_for_harbor():
    if not shutil.which("tmux"):
        pytest.skip("terminus-2 needs tmux")
    if sys.version_info >= (3, 12):
        return {}
    on_path = [shutil.which(f"python3.{minor}") for minor in (12, 13, 14)]
    for python in filter(None, [*on_path, *sorted(Path.home().glob(".pyenv/versions/3.1[2-4].*/bin/python"))]):
        if not subprocess.run([python, "-V"], capture_output=True).returncode:
            return {"python": str(python)}
    pytest.skip("terminus-2 needs Python 3.12 or later")


@dataclass(frozen=True)
class Agent:
    name: str
    script: Callable[[dict], object]
    options: Callable[[], dict] = dict
    """The harness's options. It skips the test if the agent cannot run here."""
    takes_tools: bool = False


_SUBMIT = Say(None, [("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})])
_RLM = _steps(
    _repl(f"open(workdir + '/word.txt', 'w').write({WORD!r})\nprint(context[:100], context[-20:], len(context))"),
    _repl("answer['content'] = 'wrote ' + str(6 * 7)\nanswer['ready'] = True"),
)
_OWN_PROGRAM = {"command": 'python3 "$PROGRAM_DIR/agent.py"', "folder": Path(__file__).with_name("own_agent")}

AGENTS = {
    agent.name: agent
    for agent in (
        Agent("command", shell_then("shell", "script"), lambda: _OWN_PROGRAM | {"mcp": True}, takes_tools=True),
        Agent("mini-swe-agent", shell_then("bash", "command", _SUBMIT)),
        Agent("codex", shell_then("exec_command", "cmd"), takes_tools=True),
        Agent("claude-code", shell_then("Bash", "command"), takes_tools=True),
        Agent("terminus-2", _terminus, _python_for_harbor),
        Agent("rlm", _RLM),
    )
}


async def run_errand(agent, taskset=Errand, script=None, **settings):
    """The rollout's output and the engine's calls. The first use of an agent installs it."""
    with StandIn(script or agent.script) as engine:
        output = await rollout(taskset, engine.url, harness={"name": agent.name, **agent.options()}, **settings)
    return output, engine.calls


def assert_exact(output, calls):
    """Each of the engine's answered calls is a turn, with its very ids and logprobs, and nothing else is trained."""
    assert output.error is None, output.error
    answered = sorted((call.prompt_ids, call.token_ids, call.logprobs) for call in calls if call.token_ids)
    recorded = []
    for turn in output.trajectory:
        branch, sampled = output.branches[turn.branch], slice(turn.start, turn.end)
        assert all(branch.loss_mask[sampled])
        ids = list(branch.token_ids)
        recorded.append((ids[: turn.start], ids[sampled], list(branch.logprobs[sampled])))
    assert sorted(recorded) == answered
    assert sum(sum(branch.loss_mask) for branch in output.branches) == sum(len(ids) for _, ids, _ in answered)
