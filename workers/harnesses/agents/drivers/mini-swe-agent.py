"""Runs mini-swe-agent on one task, inside the sandbox."""

import os


def drive(job):
    os.environ.update(MSWEA_GLOBAL_CONFIG_DIR=job["folder"], MSWEA_SILENT_STARTUP="1")
    os.environ["MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT"] = "1"  # it would retry a refusal for five minutes
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    config = get_config_from_spec("mini.yaml")
    config["model"]["model_kwargs"]["timeout"] = job["timeout"]
    model = LitellmModel(model_name=f"openai/{job['model']}", cost_tracking="ignore_errors", **config["model"])
    shell = LocalEnvironment(timeout=job["command_timeout"], **config["environment"])
    settings = config["agent"] | {"cost_limit": 0}
    if job["system_prompt"]:  # as a variable, so that it is never read as a template
        settings["system_template"] += "\n{{ task_system_prompt }}"
    ending = DefaultAgent(model, shell, **settings).run(job["prompt"], task_system_prompt=job["system_prompt"])
    return ending["exit_status"] == "Submitted"
