"""Calls the Docker Engine through its SDK. Everything here blocks, and fails with SandboxError."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from envserver.workers.errors import SandboxError
from envserver.workers.plugins import missing_extra

try:
    import docker
    from docker.errors import APIError, DockerException, NotFound
except ImportError:
    raise missing_extra("the docker runtime", "docker") from None

CONNECTIONS = 64

SNAPSHOTS = "envserver-snapshot"
"""The repository of snapshots. A snapshot's tag is the label of the container that it was made from."""

_LABEL = "envserver"
_TIMEOUT, _EXIT_TIMEOUT = 300, 2
_BEING_REMOVED = 409


@dataclass(frozen=True)
class Image:
    env: dict[str, str]
    user: str
    workdir: str
    has_volumes: bool


def image(name: str, pull: bool) -> Image:
    with _api(f"use the image {name!r}") as api:
        try:
            found = api.inspect_image(name)
        except NotFound:
            if not pull:
                raise SandboxError(f"Docker has no image {name!r}; pull or build it", retryable=False) from None
            for progress in api.pull(name, stream=True, decode=True):
                if "error" in progress:
                    raise DockerException(progress["error"]) from None
            found = api.inspect_image(name)
    settings = found.get("Config") or {}
    env = {key: value for key, _, value in (entry.partition("=") for entry in settings.get("Env") or ())}
    return Image(env, settings.get("User") or "", settings.get("WorkingDir") or "", bool(settings.get("Volumes")))


def create(name: str, settings: dict[str, Any]) -> list[str]:
    """Create a container, and return the Engine's warnings."""
    with _api("create a container") as api:
        return api.create_container_from_config(settings | {"Labels": {_LABEL: name}}, name).get("Warnings") or []


def start(name: str) -> None:
    with _api("start a container") as api:
        api.start(name)


def is_running(name: str) -> bool:
    with _api("inspect a container") as api, contextlib.suppress(NotFound):
        return bool(api.inspect_container(name)["State"]["Running"])
    return False


def archive(name: str, path: str) -> bytes | None:
    """Return a tar file that holds `path` under its last name, or None if there is no such path."""
    with _api(f"read {path} from the image") as api, contextlib.suppress(NotFound):
        return b"".join(api.get_archive(name, path)[0])
    return None


def ran_out_of_memory(name: str, since: float) -> bool:
    """Return True if the kernel killed a process in the container for memory, and nobody ran `docker kill`."""
    with _api("list events") as api:
        filters = {"container": name, "event": ["oom", "kill"]}
        events = api.events(since=int(since), until=int(time.time()) + 2, filters=filters, decode=True)
        return {event["Action"] for event in events} == {"oom"}


@functools.cache
def storage_folder() -> str | None:
    """Return the folder in which the Engine keeps containers' files, if this process sees it."""
    with _api("describe itself") as api:
        folder = api.info().get("DockerRootDir")
    return folder if folder and os.access(folder, os.F_OK) else None


def bytes_written(name: str) -> int:
    with _api("measure a container") as api:
        return sum(found.get("SizeRw", 0) for found in api.containers(size=True, filters={"name": name}))


def labelled() -> set[str]:
    with _api("list containers") as api:
        return {found["Labels"][_LABEL] for found in api.containers(all=True, filters={"label": _LABEL})}


def commit(name: str) -> int:
    """Save a container's files as a snapshot, and return the bytes that it adds to the image."""
    with _api("snapshot a container") as api:
        api.commit(name, repository=SNAPSHOTS, tag=name, pause=False)
        return int(api.history(f"{SNAPSHOTS}:{name}")[0]["Size"])


def snapshots() -> set[str]:
    with _api("list snapshots") as api:
        return {tag for found in api.images(SNAPSHOTS) for tag in found.get("RepoTags") or ()}


def remove_snapshot(tag: str) -> None:
    with _api("remove a snapshot") as api, contextlib.suppress(NotFound):
        api.remove_image(tag, noprune=True)


def removes_itself(name: str) -> bool:
    """Wait briefly for a container that is ending to go. Forcing it would run more of the Engine's helper programs."""
    with contextlib.suppress(SandboxError), _api("wait for a container") as api:
        with contextlib.suppress(NotFound):
            return not api.wait(name, timeout=_EXIT_TIMEOUT, condition="removed").get("Error")
        return True
    return False


def remove(name: str) -> None:
    with _api("remove a container") as api, contextlib.suppress(NotFound):
        try:
            api.remove_container(name, v=True, force=True)
        except APIError as error:
            if error.status_code != _BEING_REMOVED:
                raise
            api.wait(name, timeout=_TIMEOUT, condition="removed")


@contextlib.contextmanager
def _api(action: str) -> Iterator[Any]:
    try:
        yield _client(os.environ.get("DOCKER_HOST"))
    except (DockerException, OSError) as error:
        raise SandboxError(f"Docker cannot {action}: {getattr(error, 'explanation', None) or error}") from None


@functools.cache
def _client(host: str | None) -> Any:
    """Return a client for the Engine. The SDK reads DOCKER_HOST itself: `host` only keys the cache."""
    try:
        api = docker.from_env(timeout=_TIMEOUT, max_pool_size=CONNECTIONS).api
    except DockerException as error:
        raise SandboxError(f"Docker is not running at {host or 'its usual socket'}, or refuses you: {error}") from None
    api.trust_env = False  # else each request reads the environment for proxies
    return api
