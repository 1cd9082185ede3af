"""Makes the Linux calls that `os` lacks, for supervisors that build their own sandbox."""

import ctypes
import os
import struct

READ_ONLY, NO_SETUID, NO_DEVICES, NO_PROGRAMS, REMOUNT, BIND, MOVE, RECURSIVE = 1, 2, 4, 8, 32, 4096, 8192, 16384

_DETACH, _DROP_BOUND, _CAPABILITIES_VERSION = 2, 24, 0x20080522
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_libc = ctypes.PyDLL(None, use_errno=True)
_NAMES = ("capset", "ioctl", "mount", "prctl", "setns", "syscall", "umount2", "unshare")
# Looked up now, and not again in each fork. A worker imports this module on other systems too.
_FUNCTIONS = {name: _libc[name] for name in _NAMES if hasattr(_libc, name)}


def call(name: str, *arguments: object, purpose: str = "") -> None:
    """Call a function of the C library, and exit with the reason if it fails."""
    if _FUNCTIONS[name](*arguments):
        raise SystemExit(f"cannot {purpose or name}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    words = (os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    call("mount", *words, purpose=f"mount {kind or target}")


def detach(target: str) -> None:
    call("umount2", os.fsencode(target), _DETACH, purpose=f"unmount {target}")


def pivot_root(new: str, old: str) -> None:
    call("syscall", _PIVOT_ROOT[os.uname()[4]], os.fsencode(new), os.fsencode(old), purpose="change the root")


def bounding_set() -> int:
    """Return the capabilities that this process or its programs could ever have, one bit each."""
    with open("/proc/self/status", "rb") as file:  # noqa: PTH123
        return int(file.read().partition(b"CapBnd:")[2].split()[0], 16)


def keep_capabilities(kept: int, bounding: int) -> None:
    """Give up for good every capability of the `bounding` set but those in `kept`, one bit each."""
    dropped, zero = bounding & ~kept, ctypes.c_ulong(0)
    for number in range(dropped.bit_length()):
        if dropped >> number & 1:
            call("prctl", _DROP_BOUND, ctypes.c_ulong(number), zero, zero, zero, purpose="drop capabilities")
    header = struct.pack("Ii", _CAPABILITIES_VERSION, 0)
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0), purpose="drop capabilities")
