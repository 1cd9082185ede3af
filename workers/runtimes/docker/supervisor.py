"""Runs the supervisor as a container's first process, leaving the limits to the container's cgroup.

It starts a command many times faster than `docker exec`, and its exit, when the worker's socket closes, ends the
container. It runs on a small copy of Python (see `host_python`), so it imports only the lightest standard modules.
"""

import _socket
import os

from envserver.workers.runtimes.supervisor.program import Supervisor

SOCKET_PATH = "/.envserver.sock"

_NOBODY = 65534


class ContainerSupervisor(Supervisor):
    def configure(self, user: str, workdir: str, shared: str) -> None:  # type: ignore[override]
        """Look up the image's user (a name or a number, with or without `:group`), and prepare its folders."""
        name, _, group = user.partition(":")
        account = _entry("/etc/passwd", name or "0") or [name, "", name or "0", "0"]
        uid = int(account[2])
        gid = int((_entry("/etc/group", group) or ["", "", group or account[3]])[2])
        groups = [int(row[2]) for row in _table("/etc/group") if not group and account[0] in row[3].split(",")]
        self.variables[b"HOME"] = os.fsencode(account[5] if len(account) > 5 else "/")
        self.steps += [(_be_killed_first, ()), (os.setgroups, (groups,)), (os.setgid, (gid,)), (os.setuid, (uid,))]
        os.makedirs(workdir, exist_ok=True)  # noqa: PTH103
        if not os.listdir(workdir):  # noqa: PTH208
            os.chown(workdir, uid, gid)
        # The shared folder may lie under one that only root can enter, such as /root.
        while uid and (shared := shared.rpartition("/")[0]) and os.access(shared, os.W_OK):
            os.chmod(shared, os.stat(shared).st_mode | 0o111)  # noqa: PTH101, PTH116
        if not os.stat("/etc/hosts").st_size:  # noqa: PTH116
            with open("/etc/hosts", "wb") as file:  # noqa: PTH123
                file.write(b"127.0.0.1 localhost sandbox\n::1 localhost\n")
        os.setresgid(0, 0, _NOBODY)  # not even root may now lower this process's resource limits

    def limit_memory(self) -> None:
        self.next_check = None


def _be_killed_first() -> None:
    """Have the kernel take this command before the supervisor, when memory runs out."""
    os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"1000")  # `exec` closes it


def _table(path: str) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:  # noqa: PTH123
            return [row for line in file if len(row := line.rstrip("\n").split(":")) > 3]
    except FileNotFoundError:
        return []


def _entry(path: str, name_or_number: str) -> list[str] | None:
    return next((row for row in _table(path) if name_or_number in (row[0], row[2])), None)


def main() -> None:
    worker = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    worker.connect(SOCKET_PATH)
    os.dup2(worker.fileno(), 0)
    worker.close()
    ContainerSupervisor().serve()
