"""LiveCodeBench's code generation problems, read from the JSONL files of its releases."""

import base64
import io
import json
import pickle
import zlib
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from envserver import ConfigError, Row, tasks_from_rows
from envserver.tasksets._code.grading import (
    ASK_FOR_A_BLOCK,
    ProgramConfig,
    ProgramTask,
    ProgramTaskset,
    Test,
    json_arguments,
    json_column,
)
from envserver.tasksets._code.imports import CONTEST_IMPORTS
from envserver.tasksets._shared.on_demand import OnDemand

_FILES = ("test.jsonl", "test2.jsonl", "test3.jsonl", "test4.jsonl", "test5.jsonl", "test6.jsonl")
"""Release N is the first N."""
_COLUMNS = ("question_id", "question_content", "contest_date", "public_test_cases", "private_test_cases", "metadata")
_HUB_TIMEOUT = 5.0
_USE_STANDARD_STREAMS = "Read the input from standard input, and write the answer to standard output."


class LiveCodeBenchTask(ProgramTask):
    contest_date: date
    public_tests: list[dict[str, Any]]
    private_tests: str
    """As the file has them. They can be hundreds of megabytes, so they are unpacked only to be run."""


class LiveCodeBenchConfig(ProgramConfig):
    data: str = "livecodebench/code_generation_lite"
    """A Hugging Face data set id or a folder that holds test.jsonl to test6.jsonl, or one such file."""
    release: Literal["v1", "v2", "v3", "v4", "v5", "v6"] = "v6"
    """Each holds the ones before it."""
    start_date: date | None = None
    """Leave out contests before this day, as in 2024-08-01."""
    end_date: date | None = None
    """Leave out contests after this day."""
    test_timeout: PositiveInt = 6
    """Seconds of CPU time for each test. It may also sleep that long."""


class LiveCodeBench(ProgramTaskset[LiveCodeBenchTask, LiveCodeBenchConfig]):
    """Dated contest problems from LeetCode, AtCoder and Codeforces, run on their public and private tests."""

    def load_tasks(self) -> Sequence[LiveCodeBenchTask]:
        config = self.config
        if config.subset or config.split != ["train"] or config.streaming:
            raise ConfigError("LiveCodeBench has no subset, split or streaming; choose with --taskset.release")
        places = list(islice(self._places(), config.limit))
        if not places and config.limit != 0:
            raise ConfigError(f"no contest is from {config.start_date or 'the start'} to {config.end_date or 'now'}")
        files = dict.fromkeys(getattr(tasks, "fingerprint", "") for tasks, _ in places)
        return OnDemand(len(places), lambda at: places[at][0][places[at][1]], " ".join(files))

    def tests(self, task: LiveCodeBenchTask) -> Sequence[Test]:
        cases = [*task.public_tests, *_unpacked(task.private_tests)]
        if task.function:
            return [Test("call", json_arguments(case["input"]), case["output"]) for case in cases]
        return [Test("stdin", case["input"], case["output"]) for case in cases]

    def _places(self) -> Iterator[tuple[Sequence[LiveCodeBenchTask], int]]:
        config = self.config
        first, last = config.start_date or date.min, config.end_date or date.max
        is_dated = bool(config.start_date or config.end_date)
        for path in self._files():
            one_file = {"data": str(path), "revision": None, "limit": None if is_dated else config.limit}
            tasks = tasks_from_rows(config.model_copy(update=one_file), self._task, _COLUMNS)
            yield from (
                (tasks, at) for at in range(len(tasks)) if not is_dated or first <= tasks[at].contest_date <= last
            )

    def _files(self) -> Iterator[Path]:
        given = Path(self.config.data).expanduser()
        if given.is_file() or given.suffix == ".jsonl":
            if self.config.release != "v6":
                raise ConfigError(f"--taskset.release is for a folder or the hub, and {given} is one file")
            yield given
            return
        for name in _FILES[: int(self.config.release[1:])]:
            yield given / name if given.is_dir() else self._download(name)

    def _download(self, name: str) -> Path:
        from huggingface_hub import HfApi, hf_hub_download

        data, revision, failure = self.config.data, self.config.revision, None
        try:  # left to itself, a download retries for minutes
            HfApi().dataset_info(data, revision=revision, timeout=_HUB_TIMEOUT, expand=["sha"])
        except Exception as error:
            failure = error
        try:
            path = hf_hub_download(data, name, repo_type="dataset", revision=revision, local_files_only=bool(failure))
        except Exception as error:
            cause = (str(failure or error).strip() or type(failure or error).__name__).splitlines()[0]
            raise ConfigError(
                f"cannot fetch {name} of {data} from the Hugging Face hub: {cause}; "
                "to use local files, pass --taskset.data FOLDER"
            ) from error
        return Path(path)

    def _task(self, row: Row) -> LiveCodeBenchTask:
        starter = (row.get("starter_code") or "").strip()
        form = f"Complete this code:\n\n```python\n{starter}\n```" if starter else _USE_STANDARD_STREAMS
        return LiveCodeBenchTask(
            prompt=f"{row.text('question_content')}\n\n{form}\n\n{ASK_FOR_A_BLOCK}",
            system_prompt=self.config.system_prompt,
            info={name: row[name] for name in ("question_id", "platform", "difficulty") if name in row},
            function=json_column(row, "metadata").get("func_name") if row["metadata"] else None,
            preamble=CONTEST_IMPORTS,
            contest_date=_day(row.text("contest_date")),
            public_tests=json_column(row, "public_test_cases"),
            private_tests=row["private_test_cases"],
        )


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text[:10])
    except ValueError:
        raise ValueError(f"column 'contest_date' holds {text[:40]!r}; write it as in 2024-08-01") from None


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"the private tests are a pickle that would run {module}.{name}")


def _unpacked(tests: str) -> Any:
    """Decode a problem's tests, which are JSON, or base64 of zlib of a pickle of JSON."""
    if tests.startswith("["):
        return json.loads(tests)
    return json.loads(_DataOnly(io.BytesIO(zlib.decompress(base64.b64decode(tests)))).load())
