"""The Python that the worker's own is based on. Sandboxes run it, mounted or as a copy."""

import re
import subprocess
import sys
from pathlib import Path

BASE_PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def shared_libraries(programs: list[Path]) -> list[Path]:
    """The libraries that `programs` load, the loader among them, under the names that they ask for."""
    report = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    return sorted({Path(path) for path in re.findall(r"^\t(?:.* => )?(/.*) \(0x", report, re.MULTILINE)})
