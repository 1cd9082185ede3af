"""Builds this host's bubblewrap command, and finds out whether it works here."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from envserver.workers.cache import shared_root
from envserver.workers.runtimes.bubblewrap import layout
from envserver.workers.runtimes.host_python import BASE_PYTHON
from envserver.workers.runtimes.supervisor import seccomp

_NAMESPACES = "--unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try --hostname sandbox"
_LIFETIME = "--as-pid-1 --die-with-parent --new-session --chdir /"
_TEMPLATE_CAPABILITIES = ("SYS_ADMIN", "NET_ADMIN", "SETPCAP")
_UNMAPPED_USER = 65534  # how a user namespace shows the host's root when it has no name for it
SMALLEST_LIMIT = 1 << 20
SUPERVISOR_CAPABILITIES = {"CHOWN": 0, "KILL": 5, "SETGID": 6, "SETUID": 7, "SYS_PTRACE": 19}
"""What a root worker's supervisor keeps, with the kernel's numbers."""


@functools.cache
def is_root() -> bool:
    """Return True if this is the host's own root user, and not a rootless container's."""
    return Path("/proc/version").stat().st_uid == os.geteuid() != _UNMAPPED_USER


def kernel_version() -> list[int]:
    return [int(part) for part in re.findall(r"\d+", platform.release())[:2]]


@functools.cache
def command(is_template: bool = False) -> tuple[str, ...]:
    words = [shutil.which("bwrap") or "bwrap", *_NAMESPACES.split(), *_LIFETIME.split(), "--cap-drop", "ALL"]
    if is_root():
        names = [*SUPERVISOR_CAPABILITIES, *(_TEMPLATE_CAPABILITIES if is_template else ())]
        return (*words, *(word for name in names for word in ("--cap-add", f"CAP_{name}")))
    # As any user but 0, a template would be put in a second user namespace, with no power over the first one's mounts.
    return (*words, "--unshare-user", *(("--uid", "0", "--gid", "0", "--cap-add", "ALL") if is_template else ()))


@functools.cache
def problem() -> str | None:
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        return "it needs Linux on x86_64 or aarch64"
    if not shutil.which("bwrap"):
        return "bwrap is not on PATH; install bubblewrap 0.7 or later (apt install bubblewrap)"
    if is_root() and Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
        return "the host's root, in a user namespace, cannot limit a sandbox's processes"
    if not is_root() and kernel_version() < [5, 14]:
        return "before Linux 5.14, only root can limit a sandbox's processes"
    try:
        shared_root().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return f"cannot make {shared_root()} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
    mounts = layout.arguments("/workspace", SMALLEST_LIMIT, False, (), {})
    argv = [*command(), "--unshare-net", *mounts, str(BASE_PYTHON), "-ISc", "import ctypes"]
    trial = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if trial.returncode:
        said = " ".join(trial.stderr.split())[-300:]
        return f"{said} (it needs bubblewrap 0.7 or later, and the right to make namespaces)"
    return None
