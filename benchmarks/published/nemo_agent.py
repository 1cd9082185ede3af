"""Plays scripts through NeMo Gym's own agent, with no launcher or Ray, and prints their rewards."""

# ruff: noqa: E402  (Ray is blocked before anything can import it)

import asyncio
import json
import os
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

sys.modules["ray"] = None
os.environ["NEMO_GYM_CONFIG_DICT"] = "{dry_run: false}"

import aiohttp
import uvicorn
from fastapi import FastAPI
from nemo_gym.config_types import BaseServerConfig
from nemo_gym.server_utils import ServerClient
from omegaconf import OmegaConf
from responses_api_agents.gymnasium_agent.app import GymnasiumAgent
from responses_api_agents.simple_agent.app import SimpleAgent


def output_item(said, number):
    if isinstance(said, str):
        content = [{"type": "output_text", "text": said, "annotations": []}]
        return {"type": "message", "id": f"m{number}", "role": "assistant", "content": content}
    return {"type": "function_call", "call_id": f"c{number}", "name": said[0], "arguments": json.dumps(said[1])}


def agent_app(job, agent_port, model_port):
    ports = {
        "resources": ("resources_servers", urlsplit(job["url"]).port),
        "agent": ("responses_api_agents", agent_port),
        "model": ("responses_api_models", model_port),
    }
    servers = {name: {kind: {name: {"host": "127.0.0.1", "port": port}}} for name, (kind, port) in ports.items()}
    client = ServerClient(
        head_server_config=BaseServerConfig(host="127.0.0.1", port=0), global_config_dict=OmegaConf.create(servers)
    )
    settings = {"name": "agent", "host": "127.0.0.1", "port": agent_port, "entrypoint": "app.py"}
    settings |= {f"{name}_server": {"type": ports[name][0], "name": name} for name in ("resources", "model")}
    settings |= {"max_steps": job["max_steps"]} if job["max_steps"] else {}
    cls = GymnasiumAgent if job["kind"] == "steps" else SimpleAgent
    return cls(config=cls.model_fields["config"].annotation(**settings), server_client=client).setup_webserver()


async def main(job):

    model, script, turns = FastAPI(), [], []

    @model.post("/v1/responses")
    async def respond():
        turns.append(output_item(script[len(turns) % len(script)], len(turns)))
        fixed = {"id": "r", "object": "response", "created_at": 0, "model": "script", "tool_choice": "auto"}
        return fixed | {"output": turns[-1:], "tools": [], "parallel_tool_calls": True}

    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    ports = [listener.getsockname()[1] for listener in listeners]
    servers = [uvicorn.Server(uvicorn.Config(app, log_level="error")) for app in (agent_app(job, *ports), model)]
    serving = [asyncio.create_task(server.serve([each])) for server, each in zip(servers, listeners, strict=True)]
    row, rewards = json.loads(Path(job["examples"]).read_text().splitlines()[0]), []
    for script[:] in job["scripts"]:
        turns.clear()
        async with aiohttp.request("POST", f"http://127.0.0.1:{ports[0]}/run", json=row, raise_for_status=True) as run:
            rewards.append((await run.json())["reward"])
    print(json.dumps(rewards))
    for server in servers:
        server.should_exit = True
    await asyncio.gather(*serving)


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
