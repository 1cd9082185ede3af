"""Writes chosen rollouts as chat data, in the layout that `datasets` and TRL's SFT trainer read."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from envserver._viewer.conversation import threads
from envserver._viewer.index import Index, Mask, Numbers, SavedRollout
from envserver.protocol.output import Message

Row = dict[str, Any]

_ROWS_PER_GROUP = 1000


def best_of_each_task(index: Index, matches: Mask, agent: str | None, most: int) -> Numbers:
    """Returns the `most` matching entries of each task with the highest rewards, the newest first among equals."""
    rows = np.flatnonzero(matches)
    rows = rows[np.lexsort((-rows, -index.rewards(agent)[rows], index.task_numbers[rows]))]
    tasks = index.task_numbers[rows]
    return np.sort(rows[np.arange(len(rows)) - np.searchsorted(tasks, tasks) < most])


def chat_rows(rollout: SavedRollout, agent: str | None) -> Iterator[Row]:
    """Yields a row for each thread of a trained agent, up to its last reply."""
    messages = rollout.prompt + rollout.completion
    speakers = {turn.message: turn.agent for turn in rollout.trajectory}
    written: set[int] = set()
    for thread in threads(rollout.parents, len(messages)):
        last = next((node for node in reversed(thread) if node in speakers), None)
        if last is None or last in written or agent not in (None, speakers[last]):
            continue
        written.add(last)
        yield {
            "messages": [_for_templates(messages[node]) for node in thread[: thread.index(last) + 1]],
            # As text, which TRL parses, since Arrow would fill each schema with the keys of all the others.
            "tools": msgspec.json.encode(rollout.oai_tools or []).decode(),
            "reward": rollout.rewards.get(speakers[last], rollout.reward),
            "taskset": rollout.task,
            "example_id": rollout.example_id,
            "rollout_id": rollout.rollout_id,
            "agent": speakers[last],
            "policy_version": rollout.policy_version,
        }


def write_jsonl(rows: Iterable[Row], path: Path) -> int:
    """Returns how many rows it wrote. The first row with each shape of message goes to the top.

    `datasets` takes a file's types from its first 10 MB, and refuses a tool call that first comes after them.
    """
    count, seen = 0, set[frozenset[tuple[str, type]]]()
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as rest:
        for row in rows:
            shapes = {frozenset((name, type(value)) for name, value in one.items()) for one in row["messages"]}
            (rest if shapes <= seen else file).write(msgspec.json.encode(row) + b"\n")
            seen |= shapes
            count += 1
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    return count


def write_parquet(rows: Iterable[Row], path: Path) -> int:
    """Returns how many rows it wrote. Each message has Parquet's JSON type, so none gains the fields of another."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    text, number = pa.string(), pa.int64()
    columns = {"messages": pa.list_(text), "tools": text, "reward": pa.float64(), "taskset": text}
    stored = pa.schema(columns | {"example_id": number, "rollout_id": text, "agent": text, "policy_version": number})
    schema = stored.set(0, pa.field("messages", pa.list_(pa.json_())))
    count, rest = 0, iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(itertools.islice(rest, _ROWS_PER_GROUP)):
            encoded = [row | {"messages": [msgspec.json.encode(one) for one in row["messages"]]} for row in group]
            writer.write_table(pa.Table.from_pylist(encoded, stored).cast(schema))
            count += len(group)
    return count


def _for_templates(message: Message) -> Message:
    """Returns a message as chat templates take it: with content that is never None, and arguments as an object."""
    plain = {name: value for name, value in message.items() if value is not None}
    plain.setdefault("content", "")
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain.pop("reasoning"))
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with contextlib.suppress(ValueError, RecursionError):  # the model wrote no object, so its text stays
                return call | {"function": function | {"arguments": msgspec.json.decode(text, type=dict[str, Any])}}
    return call
