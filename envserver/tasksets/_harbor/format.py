"""Reads a Harbor task folder (task.toml's schema 1.4), and refuses what cannot run here."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    BaseModel,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from envserver import ConfigError

_CANARY = re.compile(r"\A(?:[^\S\n]*(?:<!--.*canary.*-->|#.*canary.*)[^\S\n]*(?:\n|\Z))*", re.IGNORECASE)
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*([GMK])\s*", re.IGNORECASE)
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}
_NETWORKS = ("public", "no-network")
_UNSUPPORTED_IN_ENVIRONMENT = ("gpus", "tpu", "mcp_servers", "skills_dir", "env", "allowed_hosts")
_UNSUPPORTED_KEYS = {
    "": ("steps",),
    "environment": _UNSUPPORTED_IN_ENVIRONMENT,
    "agent": ("user", "allowed_hosts"),
    "verifier": ("user", "allowed_hosts"),
    "verifier.environment": _UNSUPPORTED_IN_ENVIRONMENT,
}


class Unsupported(ConfigError):
    pass


class Healthcheck(BaseModel):
    command: str
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: int = 3


class Environment(BaseModel):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: str = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    workdir: str | None = None
    network_mode: str = "public"
    healthcheck: Healthcheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_older_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        older = {f"{name}_mb": _megabytes(given[name]) for name in ("memory", "storage") if name in given}
        return older | ({"network_mode": "no-network"} if given.get("allow_internet") is False else {}) | given


class Phase(BaseModel):
    timeout_sec: PositiveFloat | None = None
    env: dict[str, str] = {}
    network_mode: str | None = None


class Collect(BaseModel):
    command: str
    timeout_sec: PositiveFloat = 60
    service: str = "main"
    user: str | int | None = None


class Verifier(Phase):
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[Collect] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or (not self.environment_mode and self.environment is not None)


class Artifact(BaseModel):
    source: str
    exclude: list[str] = []
    service: str | None = None


class Settings(BaseModel):
    environment: Environment = Environment()
    agent: Phase = Phase()
    verifier: Verifier = Verifier()
    solution: Phase = Phase()
    artifacts: list[Artifact] = []

    @field_validator("artifacts", mode="before")
    @classmethod
    def _from_paths(cls, given: Any) -> Any:
        return [{"source": one} if isinstance(one, str) else one for one in given] if isinstance(given, list) else given


def read_settings(folder: Path) -> Settings:
    path = folder / "task.toml"
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        settings = Settings.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if unsupported := [*_unsupported_settings(table, settings), *_unsupported_files(folder)]:
        raise Unsupported(f"the task {folder.name} uses what is not supported: {', '.join(unsupported)}")
    return settings


def read_instruction(folder: Path) -> str:
    """Read a task's instruction, without the opening canary lines that mark benchmark data."""
    try:
        return _CANARY.sub("", (folder / "instruction.md").read_text(encoding="utf-8-sig")).strip("\n")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {folder / 'instruction.md'}: {error}") from None


def check_test_script(folder: Path) -> None:
    """Reject a test script that cannot start, since every rollout would score 0."""
    path = folder / "tests" / "test.sh"
    if not path.is_file():
        raise ConfigError(f"{folder} has no tests/test.sh")
    if path.read_bytes().partition(b"\n")[0].endswith(b"\r"):
        raise ConfigError(f"{path} has Windows line endings, which a shell cannot run; save it with LF")


def _unsupported_settings(table: dict[str, Any], settings: Settings) -> Iterator[str]:
    for section, keys in _UNSUPPORTED_KEYS.items():
        values = table
        for name in filter(None, section.split(".")):
            values = values.get(name, {})
        yield from (f"{section}.{key}".lstrip(".") for key in keys if values.get(key))
    verifier = settings.verifier
    for name, environment in (("environment", settings.environment), ("verifier.environment", verifier.environment)):
        if environment and environment.os.lower() != "linux":
            yield f"{name}.os"
        if environment and environment.network_mode not in _NETWORKS:
            yield f"{name}.network_mode"
    same = (settings.environment.network_mode,)
    if settings.agent.network_mode not in (None, *same):
        yield "agent.network_mode"
    if verifier.network_mode not in (None, *(_NETWORKS if verifier.is_separate else same)):
        yield "verifier.network_mode"
    if any(hook.service != "main" or hook.user for hook in verifier.collect):
        yield "verifier.collect with a service or a user"
    if verifier.is_separate and any(artifact.service not in (None, "main") for artifact in settings.artifacts):
        yield "artifacts of another service"
    if verifier.is_separate and any(not artifact.source.strip("/") for artifact in settings.artifacts):
        yield "/ as an artifact"


def _unsupported_files(folder: Path) -> Iterator[str]:
    names = ("environment/docker-compose.yaml", "tests/docker-compose.yaml", "tests/.harborignore")
    return (name for name in names if (folder / name).exists())


def _megabytes(size: Any) -> int:
    if not (parts := _SIZE.fullmatch(str(size))):
        raise ValueError(f"{size!r} is not a size such as 2G or 512M")
    return int(float(parts[1]) * _MEGABYTES[parts[2].upper()])
