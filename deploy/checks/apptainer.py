"""Runs the apptainer runtime as the user `nobody`, by itself and from deploy/slurm.sbatch.

It needs what slurm.py needs, Apptainer, Docker to make the images, and a Python and a checkout that `nobody` can read.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deploy.checks.agent_tasks import check_agent_tasks, install_agent
from deploy.checks.report import ROOT, check, run
from deploy.checks.slurm import one_node
from envserver import Client
from tests.support.container_tasks import repository_image
from tests.support.docker_image import base_image
from tests.support.server import wait_for

_AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
_TESTS = [f"tests/workers/runtimes/test_{name}.py" for name in ("apptainer", "confinement", "snapshots")]


def check_rules(archive: str) -> None:
    report = run(*_AS_NOBODY, "envserver", "check-runtime", "--runtime=apptainer", f"--runtime.image={archive}")
    check("FAIL" not in report, f"as nobody, {report.splitlines()[-1]}")
    tests = [*_AS_NOBODY, sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-mapptainer", *_TESTS]
    summary = run(*tests, env=os.environ | {"TEST_APPTAINER_IMAGE": archive}).splitlines()[-1]
    check("skipped" not in summary, f"images, limits, isolation and snapshots: {summary}")
    said = subprocess.run(["envserver", "check-runtime", "--runtime=apptainer"], capture_output=True, text=True).stderr
    check("ordinary user" in said, f"root is refused: {said.strip()}")


def check_from_slurm(folder: Path, archive: str) -> None:
    (jobs := folder / "slurm").mkdir()
    os.chown(jobs, 65534, 65534)
    with one_node(jobs) as cluster:
        cluster.run(*_AS_NOBODY, "envserver", "keys", "keys")

        @contextlib.contextmanager
        def serve(*flags: str) -> Iterator[Client]:
            submit = ("sbatch", "--parsable", "--cpus-per-task=1", ROOT / "deploy/slurm.sbatch")
            job = cluster.run(*_AS_NOBODY, *submit, *flags, "--runtime=apptainer")
            address_file = jobs / f"envserver-{job}.address"
            address = wait_for(lambda: address_file.exists() and address_file.read_text().strip())
            user = cluster.run("squeue", "--noheader", f"--jobs={job}", "--format=%u")
            check(user == "nobody", f"Slurm runs job {job} as {user}")
            with Client(address, key=jobs / "keys/client.key", connect_timeout=300) as client:
                yield client
            cluster.run("scancel", "--batch", "--signal=TERM", job)
            cluster.outcome(job)

        check_agent_tasks(serve, archive, folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = f"{name}/cache"
        base = base_image("WORKDIR /project", "ENV COLOUR=blue")
        for file, tag in (("base", base), ("repository", repository_image())):
            run("docker", "save", f"--output={folder}/{file}.tar", tag)
        install_agent()
        os.environ.update(HOME=name, TMPDIR=name, USER="nobody", LOGNAME="nobody")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        run("chown", "-R", "65534:65534", folder)
        folder.chmod(0o755)
        if "slurm" not in sys.argv:
            check_rules(f"docker-archive:{folder}/base.tar")
        if "rules" not in sys.argv:
            check_from_slurm(folder, f"docker-archive:{folder}/repository.tar")
        left = list(folder.glob("envserver-apptainer-*/*"))
        check(not left, f"no layer or snapshot is left: {left}")


if __name__ == "__main__":
    main()
