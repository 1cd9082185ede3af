"""The one taskset that `eval` or `validate` works on."""

from typing import Any

from envserver._broker.config import ServeConfig
from envserver.workers.config import TasksetChoice
from envserver.workers.errors import ConfigError
from envserver.workers.options import nearest


def one_taskset(settings: ServeConfig, command: str, count: int) -> tuple[str, dict[str, Any]]:
    """Returns the taskset's label and options, set to load at most `count` tasks unless that is -1."""
    given, tasksets = settings.taskset or TasksetChoice(), settings.tasksets
    label = given.name or (next(iter(tasksets)) if len(tasksets) == 1 else "")
    if tasksets and label not in tasksets:
        raise ConfigError(f"name one of the --tasksets for `envserver {command}`; {nearest(label, tasksets)}")
    if not label:
        raise ConfigError(f"name a taskset, as in `envserver {command} reverse-text`; `envserver list` shows them")
    values = tasksets.get(label, given).model_dump() | given.model_dump(exclude={"name"}, exclude_none=True)
    limit = str(values.get("limit", count))  # one that is no number is for the taskset to refuse
    if count >= 0 and limit.isdecimal():
        values["limit"] = min(int(limit), count)
    return label, values | {"name": values["name"] or label}
