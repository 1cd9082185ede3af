"""The contenders: how each one's server and client are started, and how they are driven once they run."""

import compileall
import contextlib
import json
import math
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peer
from benchmarks.job import Job, Report
from benchmarks.processes import ROOT, ProcessTree, clean_environment
from tests.released import install as release

Command = Callable[[Job], list[str]]
BATCH_TIMEOUT = 600
ENVSERVER_COMMAND = str(Path(sys.executable).with_name("envserver"))


def _compile_checkout() -> None:
    for folder in ("benchmarks", "envserver", "protocol", "workers"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@dataclass(frozen=True)
class Contender:
    """`client` follows `job.batches`."""

    name: str
    server: Command
    client: Command
    prepare: Callable[[], None] = _compile_checkout
    environment: Callable[[Path], dict[str, str]] = clean_environment


@dataclass(frozen=True)
class Running:
    server: ProcessTree
    client: ProcessTree

    def roll_out(self, count: int, meanwhile: Callable[[], None] = lambda: None) -> Report:
        """Have the client run and check `count` rollouts."""
        self.client.check_running()
        self.client.root.stdin.write(b"%d\n" % count)
        deadline, line = time.monotonic() + BATCH_TIMEOUT, b""
        while not line.endswith(b"\n"):
            while not select.select([self.client.root.stdout], [], [], 0.4)[0]:
                self.server.check_running()
                meanwhile()
                if time.monotonic() > deadline:
                    raise self.server.failure(f"did not finish {count} rollouts in {BATCH_TIMEOUT} s")
            if not (piece := self.client.root.stdout.read(2**20)):
                raise self.client.failure("did not finish its rollouts")
            line += piece
        return Report(**json.loads(line))

    def cpu_seconds(self) -> float:
        return self.server.cpu_seconds() + self.client.cpu_seconds()


@contextlib.contextmanager
def running(contender: Contender, job: Job) -> Iterator[Running]:
    """Start a contender's server and client together, with an empty home folder."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        scratch = Path(folder)
        env = contender.environment(scratch)
        with (
            ProcessTree(contender.server(job), env, scratch / f"{contender.name} server.log") as server,
            ProcessTree(contender.client(job), env, scratch / f"{contender.name} client.log", piped=True) as client,
        ):
            yield Running(server, client)
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.root.communicate(timeout=2)  # a server that stops would wait for a killed client's last results


def program(name: str, python: str | Path = sys.executable) -> Command:
    return lambda job: [str(python), "-m", f"benchmarks.contenders.{name}", job.to_argument()]


def _envserver(
    name: str, *, plain: bool = False, tokens: bool = False, proxy: bool = False, record: bool = False
) -> Contender:
    def serve(job: Job) -> list[str]:
        folder, has_tools = ROOT / "benchmarks" / "contenders", job.workload.turns > 1
        kind = "plain_" if plain else "tools_" if has_tools and not proxy else ""
        flags = {"taskset": folder / f"envserver_{kind}taskset.py", "bind": job.address}
        flags |= {"workers": job.workers, "inference-url": job.inference_url}
        flags |= {"worker.concurrency": max(256, math.ceil(job.concurrency / job.workers))}
        flags["inference.client"] = "chat"
        if tokens:
            flags |= {
                "inference.client": "tokens",
                "inference.renderer": "qwen3",
                "inference.tokenizer": peer.TOKENIZER,
            }
        if proxy:
            flags |= {"harness": folder / "envserver_harness.py", "harness.has-tools": has_tools}
        if record:
            flags |= {"record": "~/recording"}
        return [ENVSERVER_COMMAND, "serve", *(f"--{flag}={value}" for flag, value in flags.items())]

    client = program("envserver_client")
    if tokens:
        return Contender(name, serve, lambda job: [*client(job), "rendered"], peer.install)
    return Contender(name, serve, client)


FLOOR = Contender("floor", program("floor_broker"), program("floor_client"))
PROXY_FLOOR = Contender("floor-proxy", lambda job: [*FLOOR.server(job), "proxy"], FLOOR.client)
LEAN_FLOOR = Contender("floor-lean", lambda job: [*FLOOR.server(job), "lean"], FLOOR.client)
ENVSERVER = _envserver("envserver")
PLAIN = _envserver("envserver-plain", plain=True)
RECORD = _envserver("envserver-record", record=True)
TOKENS = _envserver("envserver-tokens", tokens=True)
PROXY = _envserver("envserver-proxy", proxy=True)
ALIKE = _envserver("envserver-alike", tokens=True, proxy=True)
VERIFIERS = Contender(
    "verifiers",
    program("verifiers_server", peer.PYTHON),
    program("verifiers_client", peer.PYTHON),
    prepare=peer.install,
    environment=peer.environment,
)


def _serve_verifiers_taskset(job: Job) -> list[str]:
    """The environment that `VERIFIERS` serves, unchanged, with tokens rendered in the workers as they are there."""
    flags = [flag for flag in TOKENS.server(job) if not flag.startswith("--taskset=")]
    arguments = json.dumps({"agent": {"harness": {"id": "verifiers_taskset"}}})
    options = {"env": "verifiers_taskset", "venv": peer.VENV, "args": arguments}
    return [*flags, "--taskset=verifiers", *(f"--taskset.{name}={value}" for name, value in options.items())]


HOSTED = Contender("envserver-hosting", _serve_verifiers_taskset, TOKENS.client, peer.install, peer.environment)


def _released(name: str, today: Contender) -> Contender:
    """The same set-up on the released commit, with that commit's own benchmark tasksets and client."""

    def on_release(command: Command) -> Command:
        def translate(job: Job) -> list[str]:
            program, *words = (word.replace(f"{ROOT}/", f"{release.install()}/source/") for word in command(job))
            as_module = ["-m", "envserver"] if program.endswith("envserver") else []
            return [str(release.install() / "bin/python"), *as_module, *words]

        return translate

    def environment(scratch: Path) -> dict[str, str]:
        return clean_environment(scratch) | {"PYTHONPATH": str(release.install() / "source")}

    return Contender(name, on_release(today.server), on_release(today.client), today.prepare, environment)


RELEASED = _released("released", ENVSERVER)
_OURS = (ENVSERVER, RELEASED, PLAIN, RECORD, TOKENS, PROXY, ALIKE, HOSTED)
CONTENDERS = {contender.name: contender for contender in (FLOOR, LEAN_FLOOR, PROXY_FLOOR, *_OURS, VERIFIERS)}
