"""Runs Terminus 2 on one task, inside the sandbox."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path


class Here:
    """Implements the part of a Harbor environment that Terminus uses, by running commands where this script runs."""

    default_user = None
    session_id = "rollout"

    async def exec(self, command, user=None, timeout_sec=None):
        from harbor.environments.base import ExecResult

        try:
            done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, errors="replace")
        except ValueError as error:  # the model typed a NUL, or half a surrogate pair
            return ExecResult(stderr=str(error), return_code=1)
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)


def drive(job):
    if not shutil.which("tmux"):  # Terminus would fetch whichever it could find
        sys.exit("terminus-2 needs tmux in the runtime")
    os.environ.update(HARBOR_TELEMETRY="off", TMUX_TMPDIR=job["folder"])
    return asyncio.run(run(job))


async def run(job):
    from harbor.agents.terminus_2 import Terminus2
    from harbor.models.agent.context import AgentContext
    from harbor.models.trial.paths import EnvironmentPaths

    folder, window = Path(job["folder"]), job["context_window"]
    EnvironmentPaths.agent_dir = folder
    agent = Terminus2(
        logs_dir=folder,
        model_name=f"openai/{job['model']}",
        api_base=os.environ["OPENAI_BASE_URL"],
        record_terminal_session=False,
        interleaved_thinking=True,
        enable_summarize=bool(window),
        model_info={"max_input_tokens": window, "input_cost_per_token": 0, "output_cost_per_token": 0}
        if window
        else None,
        llm_call_kwargs={"timeout": job["timeout"]},
    )
    await agent.setup(here := Here())
    try:
        await agent.run(job["prompt"], here, AgentContext())
    except RuntimeError as error:
        if "failed to send" not in str(error):
            raise
        return False  # the model closed its terminal, or typed what none takes
    return True
