"""Turns a SIF file, a folder or a Docker reference into a folder of files, once on a host. Everything here blocks.

A folder needs no FUSE device and no setuid helper, and the kernel can put a writable layer on top of it.
"""

import hashlib
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import structlog

from envserver.workers.cache import build_once
from envserver.workers.errors import SandboxError

log = structlog.get_logger()

_HAS_TRANSPORT = re.compile(r"\w+://|(docker|oci)-(archive|daemon):|oci:")
_UNCOMPRESSED = "-noI -noD -noF"  # the SIF file is unpacked at once


@dataclass(frozen=True)
class Image:
    root: Path
    workdir: str


def prepare(name: str, sif_folder: Path | None, pull: bool) -> Image:
    source = _source(name, sif_folder)
    path = Path(source.partition("-archive:")[2] or source)
    if path.is_dir() and (path.stat().st_uid, path.stat().st_gid) == (os.getuid(), os.getgid()):
        return Image(path, "")  # the kernel cannot change another user's files, even in a layer, so those are copied
    version = (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None

    def convert(draft: Path) -> None:
        if not version and not pull:
            raise SandboxError(f"found no SIF file for {name!r}, and --runtime.pull is off", retryable=False)
        log.info("converting an image, which happens once", image=name)
        draft.mkdir()
        packed = source
        if _HAS_TRANSPORT.match(source):  # only a SIF file keeps the image's WORKDIR
            packed = str(draft.parent / "image.sif")
            _apptainer(name, "build", f"--mksquashfs-args={_UNCOMPRESSED}", packed, source)
        _apptainer(name, "build", "--fix-perms", "--sandbox", str(draft / "root"), packed)
        (draft / "workdir").write_text(_workdir(name, packed) if Path(packed).is_file() else "")

    folder = build_once(f"apptainer/{hashlib.sha256(repr((source, version)).encode()).hexdigest()[:16]}", convert)
    return Image(folder / "root", (folder / "workdir").read_text())


def _source(name: str, sif_folder: Path | None) -> str:
    """Return what to build from. A name is a path only if it looks like one, so that no task names a stray folder."""
    if name.startswith(("/", "./", "../", "~")) or name.endswith(".sif"):
        if not (path := Path(name).expanduser().resolve()).exists():
            raise SandboxError(f"no SIF file or folder at {path}", retryable=False)
        return str(path)
    if sif_folder:
        repository, _, tag = name.rpartition("/")[2].partition(":")
        if (path := sif_folder / f"{repository}_{tag or 'latest'}.sif").exists():  # as `apptainer pull` names it
            return str(path.resolve())
    return name if _HAS_TRANSPORT.match(name) else f"docker://{name}"


def _workdir(name: str, sif: str) -> str:
    for number in re.findall(r"^(\d+) .*JSON\.Generic", _apptainer(name, "sif", "list", sif), re.MULTILINE):
        if workdir := json.loads(_apptainer(name, "sif", "dump", number, sif)).get("WorkingDir"):
            return str(workdir)
    return ""


def _apptainer(name: str, *words: str) -> str:
    result = subprocess.run(["apptainer", "--silent", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise SandboxError(f"Apptainer cannot use the image {name!r}: {' '.join(result.stderr.split())[-400:]}")
    return result.stdout
