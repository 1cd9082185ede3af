import pytest

from envserver import ConfigError, Task, Taskset, TasksetConfig, reward
from envserver.workers.config import RolloutConfig
from envserver.workers.process import interpreter
from envserver.workers.running.environment import Environment


class Plain(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="Hello.", time_limit=5000)]

    @reward
    async def one(self, task, rollout):
        return 1.0


class Names(TasksetConfig):
    timeout: float = 1
    python: str = "3.11"


class Hiding(Plain, Taskset[Task, Names]):
    pass


def configure(cls, own, **server):
    config = RolloutConfig.parse({"tasksets": {"t": {"name": f"{__name__}:{cls.__name__}", **own}}, **server})
    return RolloutConfig.model_validate_json(config.to_json())


def load(cls, own, **server):
    config = configure(cls, own, **server)
    return Environment("t", config.tasksets["t"], config)


def test_each_value_that_is_not_given_is_the_servers():
    own = {
        "limits": {"max-turns": "3", "max_total_tokens": "none"},
        "timeout": {"score": 7},
        "retries": {"rollout": {"max-retries": 2}},
        "floor-reward": "-1",
        "concurrency": "4",
    }
    limits = {"max_turns": 9, "max_output_tokens": 50, "max_total_tokens": 99}
    loaded = load(Plain, own, limits=limits, timeout={"setup": 5}, retries={"rollout": {"first_wait": 3}})
    assert (loaded.limits.max_turns, loaded.limits.max_output_tokens, loaded.limits.max_total_tokens) == (3, 50, None)
    assert (loaded.timeout.score, loaded.timeout.setup, loaded.floor_reward, loaded.concurrency) == (7, 5, -1, 4)
    assert (loaded.retries.rollout.max_retries, loaded.retries.rollout.first_wait) == (2, 3)
    assert loaded.time_limit(loaded.task(0, None)) == 5000
    assert load(Plain, {"timeout": {"rollout": 10}}).time_limit(loaded.task(0, None)) == 10


def test_a_tasksets_own_option_keeps_its_name():
    own = {"timeout": "30", "python": "3.12", "serving": {"timeout": {"rollout": 10}}}
    loaded = load(Hiding, own)
    assert (loaded.taskset.config.timeout, loaded.taskset.config.python, loaded.timeout.rollout) == (30, "3.12", 10)
    assert interpreter.choose(configure(Hiding, own), []) == (["t"], None)


@pytest.mark.parametrize(
    ("own", "asked", "said"),
    [
        ({"limits": {"max-turn": 1}}, [], "did you mean 'max-turns'"),
        ({"timeout": {"model": 1}}, [], "for the whole server"),
        ({"python": "/nowhere/python"}, [], "no Python at"),
        ({"python": "true"}, [], "needs envserver"),
        ({}, ["u"], "no taskset 'u'"),
    ],
)
def test_what_cannot_work_is_refused(own, asked, said):
    with pytest.raises(ConfigError, match=said):
        interpreter.choose(configure(Plain, own), asked)
        load(Plain, own)
