"""Runs a recursive language model on one task, inside the sandbox."""

import os
from pathlib import Path


def drive(job):
    from rlm import RLM

    client = {"model_name": job["model"], "timeout": job["timeout"]}
    client |= {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": os.environ["OPENAI_API_KEY"]}
    agent = RLM(
        backend_kwargs=client,
        max_iterations=job["max_iterations"],
        max_depth=job["max_depth"],
        custom_tools={"workdir": {"tool": str(Path.cwd()), "description": "The path of the task's folder."}},
    )
    try:
        answer = agent.completion(job["prompt"]).response
    except SystemExit:  # the model's code runs in this process
        return False
    Path(job["folder"], "answer").write_text(answer, errors="replace")
    return True
