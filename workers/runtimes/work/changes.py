"""Works out how to bring a fresh sandbox's files in line with the policy's, with no I/O.

The policy may have replaced every program in its sandbox, so all that comes from there is checked here, and the archive
that the fresh sandbox unpacks is written here. No archive of the policy's is ever parsed.
"""

import fnmatch
import io
import posixpath
import re
import shlex
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from envserver.workers.runtimes.work import runner_files

LARGEST_LISTING = 64 << 20
_UNLISTED = " -o ".join(f"-name {shlex.quote(name)}" for name in runner_files.UNLISTED_FOLDERS)
_STAT = "stat -c '%f %s %y %n'"  # BusyBox's find has no -printf
LIST = f"""
cd "$1" && shift && command -v find xargs >/dev/null && {_STAT} . >/dev/null || exit
export TZ=UTC
for path; do
    case $path in /*) ;; *) path=./$path ;; esac
    if [ -d "$path" ]; then path=$path/.; fi
    find "$path" -name '*\n*' -prune -o -exec {_STAT} {{}} + \\( {_UNLISTED} \\) -prune 2>/dev/null
done
true
"""
"""Lists the paths that follow the working folder among its arguments."""
READ_FILES = 'cd "$1" && exec xargs -0 cat'
READ_LINKS = 'cd "$1" && exec xargs -0 -n 1 readlink'

_LINE = re.compile(r"^([0-9a-f]{4}) ([0-9]{1,18}) (\S{1,20} \S{1,20}) \S{1,9} ([^\0\n]{1,4000})$", re.MULTILINE)
_LONGEST_CHAIN = 8


class Entry(NamedTuple):
    mode: int
    size: int
    modified: str
    name: str
    """The path as its own sandbox spells it."""


class Changes:
    """Compares two sandboxes' listings. As for rsync, a file with the same mode, size and time is unchanged."""

    def __init__(self, ours: bytes, theirs: bytes, workdir: str, paths: Sequence[str], exclude: Sequence[str]) -> None:
        self._roots = {_absolute(workdir, path) for path in paths}
        anywhere = (
            pattern if pattern[:1] == "/" else f"*/{pattern.removeprefix('./')}" for pattern in exclude if pattern
        )
        self._excluded = re.compile("|".join(fnmatch.translate(each.rstrip("/")) for each in anywhere) or "(?!)")
        self._before, self._theirs = _parse(ours, workdir), _parse(theirs, workdir)
        self._after = self._kept()
        self.left_out: list[str] = []
        self._new: dict[str, Entry] = {}
        for path, entry in sorted(self._theirs.items()):  # a folder comes before what it holds
            self._consider(path, entry)
        self.files = {path: entry for path, entry in self._new.items() if stat.S_ISREG(entry.mode)}
        self.links = {path: entry for path, entry in self._new.items() if stat.S_ISLNK(entry.mode)}
        self.settings = [path for path in self.files if self._has_shared_settings(path)]
        """The files among `files` whose originals `archive` needs."""

    def removed(self) -> list[str]:
        """List what must go before the archive is unpacked."""
        folders = {path for path, new in self._new.items() if _is_folder(new) and _is_folder(self._before.get(path))}
        replaced = self._new.keys() - folders
        return [path for path in self._before if path not in self._after or path in replaced]

    def archive(self, contents: bytes, targets: bytes, originals: Mapping[str, bytes]) -> bytes:
        """Pack the changes, given what READ_FILES and READ_LINKS printed."""
        files = dict(_split(contents, self.files, 0))
        links = {
            path: _absolute(posixpath.dirname(path), _text(bytes(target)))
            for path, target in _split(targets, self.links, 1)
        }
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
            for path, entry in self._new.items():
                member, data = tarfile.TarInfo(path.lstrip("/")), bytes(files.get(path, b""))
                if path in originals:
                    data = runner_files.with_original_settings(path, data, originals[path])
                if path in links:
                    if not self._stays_inside(path, links):
                        self.left_out.append(path)
                        continue
                    member.type = tarfile.SYMTYPE
                    member.linkname = posixpath.relpath(links[path], posixpath.dirname(path))
                elif _is_folder(entry):
                    member.type = tarfile.DIRTYPE
                member.mode, member.size, member.mtime = entry.mode & 0o777, len(data), _seconds(entry.modified)
                archive.addfile(member, io.BytesIO(data))
        return buffer.getvalue()

    def _kept(self) -> dict[str, Entry]:
        """Find what stays as it is whatever the policy did to it, and the folders that hold it."""
        fixed: set[str] = set()
        kept: dict[str, Entry] = {}
        for path in sorted(self._before):
            folder, name = posixpath.split(path)
            if path in self._roots and not self._excluded.match(path):
                is_fixed = path not in self._theirs and folder not in self._before
            else:
                is_fixed = folder in fixed or self._is_off_limits(path)
            if is_fixed:
                fixed.add(path)
                is_cache = name in runner_files.CACHES or name.endswith(".pyc")
                if is_cache and not _is_folder(self._theirs.get(folder)):
                    continue  # it goes with its folder
                while path in self._before and path not in kept:
                    kept[path] = self._before[path]
                    path = posixpath.dirname(path)
        self._fixed = fixed
        return kept

    def _consider(self, path: str, entry: Entry) -> None:
        folder, before = posixpath.dirname(path), self._before.get(path)
        if path in self._roots:
            if folder in self._theirs and not _is_folder(self._after.get(folder)):
                return
        elif not _is_folder(self._after.get(folder)) or folder in self._fixed:
            return
        is_same = before and (before[:3] == entry[:3] or (_is_folder(entry) and before.mode == entry.mode))
        if before and is_same:
            self._after[path] = before
        elif self._may_cross(path, entry):
            self._after[path] = self._new[path] = entry
        elif posixpath.basename(path) not in runner_files.CACHES and not self._excluded.match(path):
            self.left_out.append(path)

    def _may_cross(self, path: str, entry: Entry) -> bool:
        if stat.S_IFMT(entry.mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        if path in self._after and not _is_folder(entry):  # it would replace a folder that holds something fixed
            return False
        if path in self._roots:
            return not self._excluded.match(path)
        is_new_environment = f"{path}/pyvenv.cfg" in self._theirs
        return not (self._is_off_limits(path) or is_new_environment or self._shadows_the_runner(path, entry))

    def _is_off_limits(self, path: str) -> bool:
        is_environment = f"{path}/pyvenv.cfg" in self._before
        return is_environment or runner_files.is_protected(posixpath.basename(path)) or bool(self._excluded.match(path))

    def _shadows_the_runner(self, path: str, entry: Entry) -> bool:
        """Say whether this is a new module with a runner's module's name, in a folder that may be on Python's path."""
        if path in self._before or _is_folder(entry) or not (stat.S_ISLNK(entry.mode) or path.endswith((".py", ".so"))):
            return False
        folder, name = posixpath.split(path)
        if name.startswith("__init__."):
            folder, name = posixpath.split(folder)
        is_top_level = folder in self._roots or (folder in self._before and f"{folder}/__init__.py" not in self._before)
        return is_top_level and runner_files.is_runner_module(name.partition(".")[0])

    def _has_shared_settings(self, path: str) -> bool:
        return posixpath.basename(path) in runner_files.SHARED_SETTINGS and path not in self._roots

    def _stays_inside(self, path: str, links: Mapping[str, str]) -> bool:
        if posixpath.basename(path) in runner_files.SHARED_SETTINGS:
            return False
        for _ in range(_LONGEST_CHAIN):
            path = links.get(path, path)
        entry = self._after.get(path)
        return entry is not None and not stat.S_ISLNK(entry.mode) and path not in self._fixed


def names(entries: Mapping[str, Entry]) -> bytes:
    return nul_separated([entry.name for entry in entries.values()])


def nul_separated(paths: Sequence[str]) -> bytes:
    return "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")


def _parse(listing: bytes, workdir: str) -> dict[str, Entry]:
    return {
        _absolute(workdir, name): Entry(int(mode, 16), int(size), modified, name)
        for mode, size, modified, name in _LINE.findall(_text(listing))
    }


def _split(data: bytes, entries: Mapping[str, Entry], gap: int) -> Iterator[tuple[str, memoryview]]:
    start = 0
    for path, entry in entries.items():
        yield path, memoryview(data)[start : start + entry.size]
        start += entry.size + gap


def _seconds(modified: str) -> int:
    """Read a file's time, which decides what `make` builds again."""
    try:
        return max(0, int(datetime.fromisoformat(f"{modified}+00:00").timestamp()))
    except ValueError:
        return 0


def _absolute(folder: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def _is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
