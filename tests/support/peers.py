"""Other projects' packages, in cached venvs of their own. `python -m tests.support.peers` makes them all."""

import os
import subprocess
import sys

import pytest

from benchmarks import peer
from benchmarks.processes import ROOT, clean_environment
from benchmarks.published import peers as published_peers

BRIDGE_VENV = peer.CACHE / "verifiers-0.1.14"
SWEBENCH = peer.CACHE / "swebench-5.0.2"


def _python(venv):
    if not (venv / "installed").exists():
        pytest.skip(f"{venv.name} is not installed; run `python -m tests.support.peers`")
    return str(venv / "bin" / "python")


def bridge_python():
    """Has verifiers 0.1.14, and envserver."""
    return _python(BRIDGE_VENV)


def gateway_client_python():
    """Has verifiers 0.4.0, and no envserver."""
    return _python(peer.VENV)


def swebench_package():
    """Its source alone, with the one dependency that its parsers import."""
    _python(SWEBENCH)
    return SWEBENCH / "swebench"


def in_place_of_our_python(python):
    """A `prefix` for `tests.support.server.Command`."""
    return ("sh", "-c", 'shift; exec "$0" "$@"', python)


def games_python():
    """Has GEM and OpenEnv, and no envserver."""
    return _python(published_peers.GAMES)


def nemo_venv():
    """Has NeMo Gym, and no envserver."""
    _python(published_peers.NEMO)
    return published_peers.NEMO


def environment(scratch, *import_paths):
    """No key or setting of the user's, and every vendor's default URL led to a closed local port."""
    urls = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "PRIME_INFERENCE_URL", "PRIME_API_BASE_URL", "PRIME_BASE_URL")
    return (
        clean_environment(scratch)
        | dict.fromkeys(urls, "http://127.0.0.1:1")
        | {"OPENAI_AGENTS_DISABLE_TRACING": "1", "PYTHONPATH": os.pathsep.join(map(str, import_paths))}
    )


def install():
    peer.install()
    published_peers.install()
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, BRIDGE_VENV], check=True)
    # Every time, so that the venv has this checkout's entry points.
    install = ["pip", "install", "--compile-bytecode", "-p", BRIDGE_VENV, "-e", f"{ROOT}[verifiers]"]
    subprocess.run([*uv, *install], check=True)
    (BRIDGE_VENV / "installed").touch()
    subprocess.run(
        [*uv, "pip", "install", "-p", sys.executable, "--no-deps", "--target", SWEBENCH, "swebench==5.0.2", "unidiff"],
        check=True,
    )
    (SWEBENCH / "installed").touch()


if __name__ == "__main__":
    install()
