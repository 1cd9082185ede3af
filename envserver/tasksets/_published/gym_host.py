"""Plays text environments in the `gym` taskset's child process."""

import difflib
import hashlib
import importlib
import importlib.util
import inspect
import json
import random
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from envserver.tasksets._published.hosting import Parent, Refusal, encode, explain

_HOST_FAULTS = (OSError, MemoryError, ImportError)
"""What a step may raise that no action explains."""


def main(parent: Parent) -> None:
    make = partial(_find(parent.settings["env"]), **parent.settings["args"])
    env = make()  # so that a wrong argument is refused now, and every fork has the imports
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise Refusal(f"{parent.settings['env']} has no {method} method")
    source = getattr(sys.modules.get(type(env).__module__), "__file__", None)
    _close(env)
    parent.answer(digest=hashlib.sha256(Path(source).read_bytes() if source else b"").hexdigest())
    parent.fork_on_request(partial(_serve, make))


def _find(name: str) -> Any:
    where, _, attribute = name.partition(":")
    if where.endswith(".py"):
        return _in_file(Path(where).expanduser(), attribute)
    try:
        if found := getattr(importlib.import_module(where), attribute, None):
            return found
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
    if not importlib.util.find_spec("gem"):
        raise Refusal(f"{name} is not a module:Class or a file.py; for one of GEM's ids, pip install gem-llm")
    registration = importlib.import_module("gem.envs.registration")
    if name not in registration.ENV_REGISTRY:
        close = difflib.get_close_matches(name, registration.ENV_REGISTRY, n=1, cutoff=0)
        raise Refusal(f"{name} is not a module:Class, a file.py or one of GEM's ids; did you mean {close[0]!r}?")
    return partial(registration.make, name)


def _in_file(path: Path, attribute: str) -> Any:
    spec = importlib.util.spec_from_file_location("_gym_environment", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Refusal(f"no Python file at {path.absolute()}")
    sys.path.append(str(path.absolute().parent))  # it may import the files beside it
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    own = [value for value in vars(module).values() if inspect.isclass(value) and value.__module__ == spec.name]
    classes = {cls.__name__: cls for cls in own if hasattr(cls, "step")}
    if found := getattr(module, attribute, None):
        return found
    if attribute or len(classes) != 1:
        raise Refusal(f"name a class as {path}:CLASS; those with a step method are: {', '.join(classes) or 'none'}")
    return next(iter(classes.values()))


def _serve(make: Callable[[], Any], link: socket.socket) -> None:
    env = None
    for line in link.makefile("rb"):
        request = json.loads(line)
        if "close" in request:
            _close(env)
            link.sendall(encode({}))
            continue
        try:
            if "reset" in request:
                env = None
                _seed(request["seed"])
                env = make()
                answer = _reset(env, request["seed"], request["reset"])
            else:
                answer = _step(env, request["step"])
        except Exception as error:
            answer = {"fault": explain(error)}
        link.sendall(encode(answer))


def _seed(seed: int) -> None:
    """Seed the process's generators, so that a group's members get the same problem from any environment."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _reset(env: Any, seed: int, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(env.reset).parameters.values()
    takes_seed = any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    result = env.reset(**({"seed": seed} if takes_seed else {}) | arguments)
    return {"text": _text(*result) if isinstance(result, tuple) else _text(result)}


def _step(env: Any, action: str) -> dict[str, Any]:
    try:
        result = env.step(action)
    except _HOST_FAULTS:
        raise
    except (Exception, SystemExit) as error:
        return {"crash": explain(error)}
    if not isinstance(result, tuple) or len(result) not in (3, 4, 5):
        raise Refusal("step must return (observation, reward, done), or Gymnasium's five values")
    observation, reward, done, *rest = result
    truncated = len(rest) == 2 and bool(rest[0])
    text = _text(observation, rest[-1] if rest else None)
    return {"text": text, "reward": float(reward), "done": bool(done) or truncated, "truncated": truncated}


def _text(observation: Any, info: Any = None) -> str:
    """Return what the model reads. GEM keeps a game's board in the `prefix` and `suffix` of its info."""
    if not isinstance(observation, str | None):
        observation = json.dumps(observation, default=str, ensure_ascii=False)
    around = info if isinstance(info, dict) else {}
    return "\n".join(str(part) for part in (around.get("prefix"), observation, around.get("suffix")) if part)


def _close(env: Any) -> None:
    if callable(close := getattr(env, "close", None)):
        close()
