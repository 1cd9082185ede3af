"""Terminal-Bench 2.0, a Harbor data set with an image on Docker Hub for each task."""

from typing import Any

from pydantic import Field, model_validator

from envserver.tasksets.harbor import HarborConfig, HarborTaskset

_REPOSITORY = "https://github.com/laude-institute/terminal-bench-2.git"
_RELEASE = "69671fbaac6d67a7ef0dfec016cc38a64ef7a77c"
"""What Harbor's registry calls terminal-bench@2.0."""
_NEED_SERVERS = (
    *("configure-git-webserver", "git-multibranch", "hf-model-inference", "install-windows-3.11", "kv-store-grpc"),
    *("mailman", "nginx-request-logging", "pypi-server", "qemu-alpine-ssh", "qemu-startup"),
)


class TerminalBenchConfig(HarborConfig):
    data: str = _REPOSITORY
    """The URL of its Git repository, or a copy of it."""
    keep_processes: list[str] = Field(list(_NEED_SERVERS))
    """Tasks, by name or pattern, whose tests need the agent's servers alive. By default, the release's ten."""

    @model_validator(mode="before")
    @classmethod
    def _pin_the_release(cls, given: Any) -> Any:
        is_default = isinstance(given, dict) and given.get("data", _REPOSITORY) == _REPOSITORY
        return {"revision": _RELEASE} | given if is_default else given


class TerminalBench2(HarborTaskset[TerminalBenchConfig]):
    """Terminal-Bench 2.0: hard tasks at a command line, each in its own container."""
