"""Defines the options of a taskset that reads its tasks from rows."""

from typing import Any

from pydantic import Field, model_validator

from envserver.workers.authoring.taskset import TasksetConfig


class DataConfig(TasksetConfig):
    """Says where a taskset's rows come from.

    Subclass it and give `data` a default. A default `subset` or `revision` applies only to that default data.
    """

    data: str = Field(min_length=1)
    """A Hugging Face data set id, or a JSONL, JSON, CSV, TSV or Parquet file."""
    subset: str | None = None
    """The hub data set's configuration."""
    split: list[str] = Field(["train"], min_length=1)
    """The hub data set's splits, joined in this order."""
    revision: str | None = None
    """The hub data set's branch, tag or commit."""
    streaming: bool | None = None
    """Read hub data without caching it. By default it is streamed when there is a limit."""

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults_of_other_data(cls, given: Any) -> Any:
        default = cls.model_fields["data"].default
        if isinstance(given, dict) and given.get("data", default) != default:
            return {"subset": None, "revision": None} | given
        return given
