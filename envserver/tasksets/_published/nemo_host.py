"""Serves one of NeMo Gym's resources servers in the `nemo-gym` taskset's child process, with no launcher or Ray."""

import difflib
import hashlib
import importlib.util
import inspect
import json
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from envserver.tasksets._published.hosting import Parent, Refusal

_KINDS = {"simple_agent": "verify", "gymnasium_agent": "steps"}


def main(parent: Parent) -> None:
    sys.modules["ray"] = None  # type: ignore[assignment]  # importing it now fails, so nothing can start it
    if not importlib.util.find_spec("nemo_gym"):
        raise Refusal(f"{sys.executable} has no nemo-gym; name a virtual environment that has it in --taskset.venv")
    import uvicorn

    folder = _folder(parent.settings["server"])
    name, settings, agent, agent_settings = _read_config(folder, parent.settings["config"])
    if agent and agent not in _KINDS and not parent.settings["kind"]:
        raise Refusal(
            f"{folder.name} is written for its own loop, {agent}; set --taskset.kind to run it in ours anyway"
        )
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    port = listener.getsockname()[1]
    app = _app(folder, settings | parent.settings["args"] | {"name": name, "host": "127.0.0.1", "port": port})
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))

    def stop_with_the_worker() -> None:
        parent.wait_until_gone()
        server.should_exit = True
        threading.Timer(10, os._exit, [0]).start()

    parent.answer(
        url=f"http://127.0.0.1:{port}",
        kind=_KINDS.get(agent),
        max_steps=agent_settings.get("max_steps"),
        examples=str(folder / "data" / "example.jsonl"),
        digest=hashlib.sha256((folder / "app.py").read_bytes()).hexdigest(),
    )
    threading.Thread(target=stop_with_the_worker, daemon=True).start()
    server.run([listener])


def _folder(name: str) -> Path:
    import nemo_gym

    published = Path(nemo_gym.PARENT_DIR) / "resources_servers"
    for folder in (Path(name).expanduser(), published / name.replace("-", "_")):
        if (folder / "app.py").is_file():
            return folder.absolute()
    close = difflib.get_close_matches(name, [path.parent.name for path in published.glob("*/app.py")], n=1, cutoff=0)
    raise Refusal(f"{name} is neither a folder with an app.py nor one of NeMo Gym's; did you mean {close[0]!r}?")


def _read_config(folder: Path, name: str | None) -> tuple[str, dict[str, Any], str, dict[str, Any]]:
    """Return the server's name and settings, and the kind and settings of the agent that is meant to drive it."""
    from omegaconf import OmegaConf

    files = {path.stem: path for path in sorted(folder.glob("configs/*.yaml"))}
    if name is None and not files:
        return folder.name, {"entrypoint": "app.py"}, "", {}
    name = name or (next(iter(files)) if len(files) == 1 else folder.name)
    if name not in files:
        raise Refusal(f"set --taskset.config to one of {folder.name}'s: {', '.join(files) or 'it has none'}")
    blocks = {key: block for key, block in OmegaConf.load(files[name]).items() if OmegaConf.is_dict(block)}
    servers = [(key, each) for key, block in blocks.items() for each in block.get("resources_servers", {}).values()]
    agents = [pair for block in blocks.values() for pair in block.get("responses_api_agents", {}).items()]
    if not servers:
        raise Refusal(f"{files[name]} sets up no resources server")
    return servers[0][0], OmegaConf.to_container(servers[0][1], resolve=True), *(agents[0] if agents else ("", {}))


def _app(folder: Path, settings: dict[str, Any]) -> Any:
    from nemo_gym.base_resources_server import SimpleResourcesServer
    from nemo_gym.config_types import BaseServerConfig
    from nemo_gym.server_utils import ServerClient
    from omegaconf import OmegaConf

    for key, value in settings.items():
        if isinstance(value, dict) and value.get("type") in ("responses_api_models", "resources_servers"):
            raise Refusal(f"{folder.name} calls another server ({key}); start both yourself, and give --taskset.url")
    os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps({"dry_run": False})  # or it reads our arguments as its own
    os.chdir(folder)  # as their launcher does: servers open their files, and import their modules, from there
    sys.path.insert(0, str(folder))
    module = importlib.import_module("app")
    classes = [
        value
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, SimpleResourcesServer) and value.__module__ == "app"
    ]
    if not classes:
        raise Refusal(f"{folder / 'app.py'} defines no resources server")
    cls: Any = classes[-1]
    if cls.ray_enabled:
        raise Refusal(
            f"{folder.name} needs Ray, which envserver never starts; start it yourself, and give --taskset.url"
        )
    client = ServerClient(
        head_server_config=BaseServerConfig(host="127.0.0.1", port=0), global_config_dict=OmegaConf.create({})
    )
    server = cls(config=cls.model_fields["config"].annotation.model_validate(settings), server_client=client)
    app = server.setup_webserver()
    server.setup_exception_middleware(app)
    return app
