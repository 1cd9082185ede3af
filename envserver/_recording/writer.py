"""The recorder's side of `serve --record`: turns results into lines, and writes them within the size limit."""

import contextlib
import errno
import time
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import msgspec

from envserver._evaluation.lines import to_line
from envserver._evaluation.saved_run import Recording, now
from envserver._recording.growing_run import GrowingRun
from envserver._recording.parcels import Ending, Order, Parcel, Receipt
from envserver.protocol.messages import ServerInfo
from envserver.protocol.request import RunSpec
from envserver.protocol.stream import read_result
from envserver.workers.errors import ConfigError

_ROOM_FOR_NEW_GROUPS = 0.9
"""Past this share of the limit, only failures and the rest of groups already begun are saved."""
_GROUPS_REMEMBERED = 131_072
_METADATA_SECONDS = 5.0


class Writer:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._run: GrowingRun | None = None
        self._server: ServerInfo | None = None
        self._begun: OrderedDict[str, None] = OrderedDict()
        self._dropped: Counter[str] = Counter()
        """Not yet added to the metadata."""
        self._metadata_due = 0.0

    def open(self) -> Receipt:
        try:
            return Receipt(size=self._opened().size)
        except ConfigError as error:
            return Receipt(problem=str(error), refused=True)
        except OSError as error:
            return Receipt(problem=self._explain(error), refused=error.errno not in (errno.ENOSPC, errno.EDQUOT))

    def write(self, parcel: Parcel) -> Receipt:
        if parcel.server:
            self._server, self._metadata_due = parcel.server, 0.0
        try:
            receipt = self._append(self._opened(), parcel.endings)
        except (OSError, ConfigError) as error:
            lost = +Counter(write_failed=sum(ending.run.n for ending in parcel.endings))
            receipt = Receipt(dropped=lost, size=self._run.size if self._run else 0, problem=self._explain(error))
        self._dropped += Counter(parcel.dropped) + Counter(receipt.dropped)
        if time.monotonic() >= self._metadata_due and (self._dropped or parcel.server):
            self._save_metadata(finished=None)
        return receipt

    def close(self) -> None:
        self._save_metadata(finished=now())

    def _opened(self) -> GrowingRun:
        self._run = self._run or GrowingRun(Path(self._order.folder), "recorded")
        return self._run

    def _append(self, run: GrowingRun, endings: list[Ending]) -> Receipt:
        receipt, pieces, limit = Receipt(size=run.size), [], self._order.max_bytes
        for ending in endings:
            favoured = ending.failed or ending.run.group in self._begun
            has_room = receipt.size < limit * (1 if favoured else _ROOM_FOR_NEW_GROUPS)
            if has_room and receipt.size + len(lines := _lines(ending)) <= limit:
                pieces.append(lines)
                receipt.size += len(lines)
                receipt.saved += ending.run.n
                self._remember(ending.run.group)
            else:
                receipt.dropped["size_limit"] = receipt.dropped.get("size_limit", 0) + ending.run.n
                receipt.problem = f"{self._order.folder} has reached --record-max-mb"
        run.append(b"".join(pieces))
        return receipt

    def _remember(self, group: str) -> None:
        self._begun[group] = None
        if len(self._begun) > _GROUPS_REMEMBERED:
            self._begun.popitem(last=False)

    def _save_metadata(self, finished: str | None) -> None:
        if not self._run:
            return
        metadata = self._run.metadata
        earlier = Counter(metadata.recording.dropped if metadata.recording else {})
        metadata.recording = Recording(self._order.share, dict(earlier + self._dropped))
        metadata.settings, metadata.finished = self._order.settings, finished
        if server := self._server:
            metadata.server, metadata.model = server, server.endpoint.model
            metadata.taskset = ", ".join(server.tasksets)
        self._dropped, self._metadata_due = Counter(), time.monotonic() + _METADATA_SECONDS
        with contextlib.suppress(OSError):  # `status` still has the counts, and the next save adds them
            self._run.save_metadata()

    def _explain(self, error: OSError | ConfigError) -> str:
        return f"cannot write to {self._order.folder}: {error.strerror}" if isinstance(error, OSError) else str(error)


def _lines(ending: Ending) -> bytes:
    request, outputs = _request(ending.request), read_result(ending.run, ending.result)
    task = request.pop("task", None)
    for output in outputs:
        output.inline_task = task  # as the client does
    beside: dict[str, Any] = {"request": request} | ({} if ending.in_share else {"outside_share": True})
    return b"".join(to_line(output, **beside) for output in outputs)


def _request(payload: bytes) -> dict[str, Any]:
    """Returns what a request set. A prefix is only named, since each of its rollouts holds the replayed turns."""
    try:
        spec = msgspec.msgpack.decode(payload, type=RunSpec)
    except (ValueError, TypeError, RecursionError):  # its rollouts' error says so
        return {}
    request = {"model": spec.model, "sampling": spec.sampling, "task": spec.task}
    prefix = spec.prefix and {"rollout_id": spec.prefix.rollout.rollout_id, "turns": spec.prefix.turns}
    return {name: value for name, value in (request | {"prefix": prefix}).items() if value is not None}
