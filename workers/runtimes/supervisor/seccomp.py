"""Builds the seccomp filter that denies some system calls to commands under bubblewrap and Apptainer."""

import errno
import struct

# {machine: (the kernel's AUDIT_ARCH value, its column in _RULES)}
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_CLONE_NEWUSER, _AF_VSOCK = 0x10000000, 40
_PRETEND = 0

# {name: (its numbers, the error it gives, a test of its first argument or None for always)}
_RULES = {
    # A user namespace could mount a file system with no size limit.
    "clone": ((56, 220), errno.EPERM, (_IF_ANY_BIT, _CLONE_NEWUSER)),
    "clone3": ((435, 435), errno.ENOSYS, None),  # its flags cannot be tested; the C library falls back to clone
    "unshare": ((272, 97), errno.EPERM, (_IF_ANY_BIT, _CLONE_NEWUSER)),
    # Memory that belongs to no process would not be counted.
    "memfd_create": ((319, 279), errno.ENOSYS, None),
    "memfd_secret": ((447, 447), errno.ENOSYS, None),
    "shmget": ((29, 194), errno.ENOSYS, None),
    "msgget": ((68, 186), errno.ENOSYS, None),
    "semget": ((64, 190), errno.ENOSYS, None),
    # Namespaces do not divide these.
    "socket": ((41, 198), errno.EAFNOSUPPORT, (_IF_EQUAL, _AF_VSOCK)),
    "io_uring_setup": ((425, 425), errno.ENOSYS, None),
    "keyctl": ((250, 219), errno.ENOSYS, None),
    "add_key": ((248, 217), errno.ENOSYS, None),
    "request_key": ((249, 218), errno.ENOSYS, None),
    "bpf": ((321, 280), errno.ENOSYS, None),
    "perf_event_open": ((298, 241), errno.ENOSYS, None),
    # These could lift the CPU limit, or hobble the supervisor, which enforces the memory limit.
    "sched_setaffinity": ((203, 122), _PRETEND, None),
    "setpriority": ((141, 140), _PRETEND, None),
    "sched_setscheduler": ((144, 119), errno.EPERM, (_IF_EQUAL, 1)),
    "sched_setattr": ((314, 274), errno.EPERM, (_IF_EQUAL, 1)),
    "prlimit64": ((302, 261), errno.EPERM, (_IF_EQUAL, 1)),
}


def program(machine: str) -> bytes:
    """Return the filter as BPF. Each step is (operation, steps to skip if true, steps to skip if false, operand)."""
    architecture, column = MACHINES[machine]
    unknown = (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), unknown]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), unknown]
    steps += _search(sorted((numbers[column], error, test) for numbers, error, test in _RULES.values()))
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _search(rules: list[tuple[int, int, tuple[int, int] | None]]) -> list[tuple[int, int, int, int]]:
    """Find a call's rule by halving, since for each command the kernel first runs the filter on every call's number."""
    allow = (_RETURN, 0, 0, _ALLOW)
    if len(rules) > 3:
        lower, upper = _search(rules[: (half := len(rules) // 2)]), _search(rules[half:])
        return [(_IF_AT_LEAST, len(lower), 0, rules[half][0]), *lower, *upper]
    steps = []
    for number, error, test in rules:
        verdict = [(_RETURN, 0, 0, _FAIL_WITH | error)]
        if test:
            verdict = [(_LOAD, 0, 0, _FIRST_ARGUMENT), (test[0], 0, 1, test[1]), *verdict, allow]
        steps += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    return [*steps, allow]
