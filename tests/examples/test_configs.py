from pathlib import Path

import pytest

from envserver import Taskset, TasksetConfig
from envserver._cli.commands import load
from envserver._cli.parsing.settings import read_settings
from envserver.workers import plugins

ROOT = Path(__file__).parents[2]
NAMES = ["animals", "gsm8k-eval", "gsm8k-train", "livecodebench-eval", "livecodebench-train", "nim"]


@pytest.fixture(autouse=True)
def _from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def tasksets(name):
    """As the command reads the file, and as a worker then reads each taskset's options."""
    is_eval = name.endswith("-eval")
    settings = read_settings(load("eval" if is_eval else "serve"), ["--config", f"examples/{name}.toml"], {})
    made = {}
    for label, choice in (settings.serve_config() if is_eval else settings).for_workers().tasksets.items():
        cls = plugins.find("taskset", choice.name, Taskset)
        options = choice.model_validate_json(choice.model_dump_json()).options
        made[label] = cls(plugins.type_argument(cls, TasksetConfig).parse(options, "taskset"))
    return made


def test_no_config_goes_unchecked():
    assert sorted(path.stem for path in (ROOT / "examples").glob("*.toml")) == NAMES


@pytest.mark.parametrize("name", ["gsm8k", "livecodebench"])
def test_the_evaluation_is_of_the_tasks_that_training_holds_out(name):
    train, held_out = (tasksets(f"{name}-train")[label].config for label in ("train", "held-out"))
    assert tasksets(f"{name}-eval")[name].config == held_out
    assert train.end_date < held_out.start_date if name == "livecodebench" else train.split != held_out.split


def test_the_animals_are_disjoint_and_balanced():
    train, held_out = (tasksets("animals")[label].load_tasks() for label in ("train", "held-out"))
    assert len({task.prompt for task in train + held_out}) == len(train) + len(held_out)
    for tasks in train, held_out:
        assert 2 * sum(task.answer == "yes" for task in tasks) == len(tasks) > 50
