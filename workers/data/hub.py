"""Reads the rows of a data set on the Hugging Face hub."""

from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import structlog
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from envserver.workers.data.arrow import ArrowRows
from envserver.workers.data.config import DataConfig
from envserver.workers.data.rows import Rows
from envserver.workers.errors import ConfigError

log = structlog.get_logger()

_TIMEOUT = 5.0
"""Seconds for the hub to answer. Left to itself, `datasets` waits and retries for minutes."""


class _StreamedRows:
    fingerprint = None

    def __init__(self, source: str, rows: list[Mapping[str, Any]]) -> None:
        self._source = source
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> Mapping[str, Any]:
        return self._rows[index]

    def locate(self, index: int) -> str:
        return f"{self._source}, row {index}"


def hub_rows(config: DataConfig) -> Rows:
    datasets.disable_progress_bars()  # every worker would draw its own
    try:
        commit = HfApi().dataset_info(config.data, revision=config.revision, timeout=_TIMEOUT, expand=["sha"]).sha
    except GatedRepoError:
        raise _unavailable(config, "it is gated, so ask for access and set HF_TOKEN") from None
    except RevisionNotFoundError:
        raise ConfigError(f"--taskset.revision: {config.data} has no revision {config.revision!r}") from None
    except RepositoryNotFoundError:
        raise _unavailable(config, "there is no such data set, or it is private and HF_TOKEN is not set") from None
    except Exception as error:
        return _without_the_hub(config, f"the hub cannot be reached ({_one_line(error)})")
    try:
        return _streamed(config, commit) if _streams(config) else _cached(config, commit)
    except Exception as error:
        raise _unavailable(config, _one_line(error)) from error


def _streams(config: DataConfig) -> bool:
    return config.limit is not None if config.streaming is None else config.streaming


def _streamed(config: DataConfig, commit: str | None) -> Rows:
    splits = [
        datasets.load_dataset(config.data, config.subset, split=split, revision=commit, streaming=True).decode(False)
        for split in config.split
    ]
    return _StreamedRows(config.data, list(islice(chain.from_iterable(splits), config.limit)))


def _cached(config: DataConfig, commit: str | None) -> Rows:
    dataset = datasets.load_dataset(config.data, config.subset, split="+".join(config.split), revision=commit)
    found = Path(dataset.cache_files[0]["filename"]).parent.name
    if commit and not found.startswith(commit):  # when a request fails, datasets takes whichever copy is newest
        raise ValueError(f"revision {commit} could not be fetched, and the cache holds {found}")
    fingerprint = None if _streams(config) else f"{found} {config.subset} {config.split}"
    return ArrowRows(config.data, dataset.data.table.slice(0, config.limit), fingerprint)


def _without_the_hub(config: DataConfig, cause: str) -> Rows:
    """Load the copy that an earlier full run left in the cache, or raise ConfigError with `cause`."""
    was_offline, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, True
    try:
        rows = _cached(config, config.revision)
    except Exception as error:
        raise _unavailable(config, cause) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    log.warning("using a cached copy", data=config.data, cause=cause)
    return rows


def _unavailable(config: DataConfig, cause: str) -> ConfigError:
    return ConfigError(
        f"cannot load {config.data} from the Hugging Face hub: {cause}; to use a local file, pass --taskset.data FILE"
    )


def _one_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
