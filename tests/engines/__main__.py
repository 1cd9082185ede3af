"""Install real engines, and run the contract suite on each, in a network namespace that has only loopback.

It needs Linux on x86-64, iproute2, 16 GB of disk, and micromamba for llama.cpp. Other options go to pytest.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download

from tests.engines import real
from tests.engines.cued_model import CONTEXT, write_cued_model

_OTHER_MODELS_CONTEXT = 2048


def main():
    parser = argparse.ArgumentParser("python -m tests.engines", description=__doc__, allow_abbrev=False)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=f"of {', '.join(real.VERSIONS)}; by default all")
    parser.add_argument("--run", help="a shell command to run in the suite's place, with $ENGINE_URL and $ENGINE_MODEL")
    parser.add_argument("--model", help="with --run: a hub id or a folder, in place of the suite's tiny model")
    parser.add_argument("--engine-flags", default="", help="further flags for the engine, as one argument")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    flags, for_pytest = parser.parse_known_args()
    if unknown := set(flags.engines) - real.VERSIONS.keys():
        parser.error(f"unknown engine {unknown.pop()!r}")
    if flags.model and not flags.run:
        parser.error("--model needs --run, since the suite is written for its own model")
    if flags.inside:
        return _run_beside(*flags.inside, flags, for_pytest)

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    real.CACHE.mkdir(parents=True, exist_ok=True)
    statuses = {}
    with FileLock(real.CACHE / "lock"), tempfile.TemporaryDirectory() as scratch:  # the engines' logs are shared
        model = _folder_of(flags.model) if flags.model else write_cued_model(Path(scratch, "cued"))
        for name in flags.engines or real.VERSIONS:
            real.install(name)
            isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
            again = [sys.executable, "-m", "tests.engines", *sys.argv[1:], "--inside", name, model]
            statuses[name] = subprocess.run([*isolated, *again]).returncode
    for name, status in statuses.items():
        print(f"{name} {real.VERSIONS[name]}: {'FAILED' if status else 'passed'}")
    return int(any(statuses.values()))


def _folder_of(model):
    if Path(model).is_dir():
        return Path(model).resolve()
    return snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns=["*/*"])


def _run_beside(name, model, flags, for_pytest):
    """Start an engine in this namespace, and return the status of the suite or of the command."""
    if subprocess.run(["ip", "route", "show", "default"], capture_output=True, check=True).stdout:
        sys.exit("this network namespace has a route out, so no engine is started")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    context = _OTHER_MODELS_CONTEXT if flags.model else CONTEXT
    with real.serving(name, model, context, shlex.split(flags.engine_flags)) as (url, worker_url):
        variables = {"ENGINE": name, "ENGINE_URL": url, "ENGINE_WORKER_URL": worker_url, "ENGINE_MODEL": model}
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["sh", "-c", flags.run] if flags.run else [sys.executable, "-m", "pytest", real.HERE, *for_pytest]
        return subprocess.run(command, env=os.environ | variables | {"HF_HUB_OFFLINE": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
