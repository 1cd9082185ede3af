"""Runs the supervisor as an Apptainer container's first process, on a writable layer that it mounts itself.

Apptainer's own overlay lacks the `userxattr` option, without which an ordinary user gets an I/O error for removing one
of the image's folders. This runs on a small copy of Python (see `host_python`), so it imports little.
"""
# ruff: noqa: PTH102, PTH103, PTH106, PTH107, PTH112, PTH123

import os
import sys

from envserver.workers.runtimes.supervisor import linux
from envserver.workers.runtimes.supervisor.linux import BIND, NO_DEVICES, NO_SETUID, RECURSIVE, REMOUNT, mount
from envserver.workers.runtimes.supervisor.program import Supervisor, prctl

# Where Apptainer mounts the host's folders. All three are out of reach once the root has changed.
IMAGE, ORIGIN, LAYER = "/.envserver-image", "/.envserver-origin", "/.envserver-layer"

_ROOT = f"{LAYER}/root"
_NO_NEW_PRIVILEGES = 38
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE and SYS_CHROOT
_KEPT = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10, 18))
_APPTAINERS_OWN = (b"APPTAINER", b"SINGULARITY", b"PS1", b"PROMPT_COMMAND", b"PWD")


class ApptainerSupervisor(Supervisor):
    def __init__(self) -> None:
        super().__init__()
        self.disks = []  # its files are on the host's disk, and not in memory
        self.variables = {name: value for name, value in os.environb.items() if not name.startswith(_APPTAINERS_OWN)}
        if self.variables.get(b"LANG", b"C") == b"C":
            self.variables[b"LANG"] = b"C.UTF-8"
        # Commands also give up the capabilities that could mount a folder, make one writable, or trace the supervisor.
        self.steps += [prctl(_NO_NEW_PRIVILEGES, 1), (linux.keep_capabilities, (_KEPT, linux.bounding_set()))]


def _change_root(shared: str, workdir: str) -> None:
    """Mount the writable layer on the image, and make that the root, with only the mounts that commands need."""
    lower = f"{ORIGIN}/upper:{IMAGE}" if os.path.isdir(ORIGIN) else IMAGE
    for name in ("upper", "work", "root"):
        os.mkdir(f"{LAYER}/{name}", 0o755)
    mount("overlay", _ROOT, "overlay", 0, f"userxattr,lowerdir={lower},upperdir={LAYER}/upper,workdir={LAYER}/work")
    mount("", "/dev", "", REMOUNT | NO_SETUID, "size=16m")
    mount("", "/dev/shm", "", REMOUNT | NO_SETUID | NO_DEVICES, "size=64m")
    with open("/etc/resolv.conf", "rb") as file:
        settings = {"resolv.conf": file.read(), "hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n"}
    # The rest is done from inside, where the image's links cannot lead to the host's folders.
    os.mkdir(f"{_ROOT}/.envserver-old")
    linux.pivot_root(_ROOT, f"{_ROOT}/.envserver-old")
    os.chdir("/")
    for folder in ("/proc", "/dev", shared):
        os.makedirs(folder, exist_ok=True)
        mount(f"/.envserver-old{folder}", folder, "", BIND | RECURSIVE)
    linux.detach("/.envserver-old")
    os.rmdir("/.envserver-old")
    for folder in ("/etc", "/tmp", workdir):
        os.makedirs(folder, exist_ok=True)
    for name, text in settings.items():
        if os.path.lexists(f"/etc/{name}"):
            os.remove(f"/etc/{name}")
        with open(f"/etc/{name}", "wb") as target:
            target.write(text)


def main() -> None:
    os.closerange(3, 1 << 16)  # Apptainer leaves some open
    os.umask(0o022)
    _change_root(*sys.argv[1:])
    ApptainerSupervisor().serve()
