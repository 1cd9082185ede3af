"""What the checks share: running a tool, and saying what held."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> str:
    """Returns the command's output, or ends the check with it."""
    result = subprocess.run(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"FAILED  {' '.join(map(str, command))}\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout.strip()


@contextmanager
def daemon(
    command: list[str], folder: Path, env: Mapping[str, str] | None = None, is_killed: bool = False
) -> Iterator[None]:
    """Runs for the length of the block. If it has died by then, the end of its log is shown."""
    path = folder / f"{command[0]}.log"
    with path.open("w") as log, subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            if process.poll() is not None:
                print(path.read_text()[-3000:])
            process.kill() if is_killed else process.terminate()


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED  {claim}")
    print(f"ok      {claim}", flush=True)
