"""A script for `StandIn` that runs the prompt as a command, and then repeats what it printed."""

from tests.support.engine import Say


def run_the_prompt(body):
    last = body["messages"][-1]
    return last["content"] if last["role"] == "tool" else Say(tool_calls=[("bash", {"command": last["content"]})])
