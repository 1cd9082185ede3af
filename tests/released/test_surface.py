"""Every name, argument, command, flag and route of the release is there today."""

import json
import sys
from pathlib import Path

import pytest

from tests.released.install import HERE, Version

NOT_FOR_CALLERS = {
    # Only the worker makes these, from private parts.
    "Episode()",
    "Runtime()",
    "Player()",
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def surfaces(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("surface")
    pythons = release / "bin/python", Path(sys.executable)
    return [json.loads(Version(python, folder).run("-P", HERE / "surface.py")) for python in pythons]


def broken_calls(old, new):
    """Yields the ways in which a call that fitted the parameters `old` fails, or means something else, with `new`."""
    old, new = ([parameter for parameter in side if not parameter[0].startswith("_")] for side in (old, new))
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in {kind for _, kind, _ in new}:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind in POSITIONAL and now[name][:2] != (index, kind):
            yield f"{name} has moved"
        elif default not in ("required", now[name][2]):
            yield f"{name} defaulted to {default}, and now to {now[name][2]}"
    for name in now.keys() - {name for name, _, _ in old}:
        if now[name][2] == "required" and not now[name][1].startswith("VAR_"):
            yield f"{name} is new and required"


def test_the_release_is_all_there_today(surfaces, release):
    old, new = surfaces
    assert old["files"]
    assert all(Path(file).is_relative_to(release) for file in old["files"])
    assert not any(Path(file).is_relative_to(release) for file in new["files"])
    # One of each kind, so that a reader that finds nothing cannot pass.
    assert {"Client.pause", "Client.info>.tasksets>.size", "Episode.session", "Session.complete"} <= old["names"].keys()
    assert {"eval -n", "serve --limits.max-turns", "list gsm8k --taskset.split"} <= set(old["flags"])
    assert {"GET /readyz", "GET /api/group", "proxy /chat/completions"} <= set(old["routes"])

    faults = [f"{name} is gone" for kind in ("flags", "routes") for name in set(old[kind]) - set(new[kind])]
    for name in old["names"].keys() - NOT_FOR_CALLERS:
        before, after = old["names"][name], new["names"].get(name)
        if after is None:
            faults.append(f"{name} is gone")
        elif before.get("async") != after.get("async"):
            faults.append(f"{name} is not called as it was")
        elif before:
            faults += [f"{name}: {fault}" for fault in broken_calls(before["parameters"], after["parameters"])]
    assert not faults, "\n".join(sorted(faults))
