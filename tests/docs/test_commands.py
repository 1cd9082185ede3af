"""Every command in the manual, short of running it: its flags are real, and so is what it names."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from envserver import ConfigError, Harness, HarnessConfig, Runtime, Taskset, TasksetConfig
from envserver._cli.commands import COMMANDS, load
from envserver._cli.parsing.settings import read_settings
from envserver.workers import plugins
from envserver.workers.config import RolloutConfig, TasksetChoice
from envserver.workers.running.own_settings import split_options
from envserver.workers.runtimes.base import RuntimeConfig
from tests.docs.manual import BLOCKS, ENGINE, PAGES, ROOT, commands, example, shell_commands
from tests.docs.reader import save

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLACEHOLDERS = {"URL": ENGINE, "second_thoughts.py": "default"}
PLACEHOLDERS |= dict.fromkeys(("my-tasks", "my_tasks.py", "my_taskset.py"), "sums.py")
BASES = {"taskset": (Taskset, TasksetConfig), "harness": (Harness, HarnessConfig), "runtime": (Runtime, RuntimeConfig)}


def each(*programs):
    """Runs a test for each use of these programs."""
    uses = {
        f"{block.page}: {shlex.join(command)}": command
        for block in BLOCKS
        for command in shell_commands(block)
        if command[0] in programs
    }
    return pytest.mark.parametrize("command", uses.values(), ids=uses)


def plugin(kind, name, options):
    base, config = BASES[kind]
    cls = plugins.find(kind, name, base)
    options_type = plugins.type_argument(cls, config)
    if kind == "taskset":
        options = split_options(TasksetChoice.parse(options), options_type, RolloutConfig())[1]
    options_type.parse(options, kind)
    return cls


def parse(name, *words):
    """As the command reads its settings, and as a worker then reads each plugin's options."""
    settings = read_settings(load(name), words, {})
    if name in ("serve", "eval", "validate") and not getattr(settings, "server", None):
        for choice in settings.for_workers().tasksets.values():
            taskset = plugin("taskset", choice.name, choice.options)
            for kind in ("harness", "runtime"):
                chosen = getattr(choice, kind) or getattr(settings, kind)
                plugin(kind, chosen.name or getattr(taskset, kind), chosen.options)
    return settings


@each("envserver")
def test_the_real_parser_takes_each_command(command, sums_file):
    Path("examples").symlink_to(ROOT / "examples")
    words = [word.strip("[]") for word in command[1:]]  # a synopsis has its optional parts in brackets
    parse(*(PLACEHOLDERS.get(word, word) for word in words))


@each("sbatch")
def test_what_follows_the_slurm_script_is_for_serve(command):
    parse("serve", *command[command.index("deploy/slurm.sbatch") + 1 :])


@pytest.mark.parametrize("page", PAGES)
def test_a_command_in_a_sentence_has_real_flags(page):
    """Such a command may be incomplete, so each flag is tried alone, and only its name has to be right."""
    for name, rest in re.findall(r"`envserver\s+([a-z]+)([^`]*)`", PAGES[page].read_text()):
        assert name in COMMANDS
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w.-]*", rest):
            try:
                read_settings(load(name), [flag], {})
            except ConfigError as error:
                assert flag == "--help" or "unknown option" not in str(error)


@each("pip")
def test_the_extras_exist(command):
    for extras in re.findall(r"\[(.*?)\]", " ".join(command)):
        assert set(extras.split(",")) <= PROJECT["project"]["optional-dependencies"].keys()


@each("python", "python3")
def test_a_script_exists_and_has_these_flags(command):
    """The benchmarks and the training scripts take minutes, or need torch."""
    if command[1:3] != ["-m", "venv"]:
        path = ROOT / (command[2].replace(".", "/") if command[1] == "-m" else command[1])
        source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert [flag for flag in re.findall(r"--[\w-]+", " ".join(command)) if f'"{flag}"' not in source] == []


@each("pytest")
def test_the_markers_exist(command):
    markers = [marker.partition(":")[0] for marker in PROJECT["tool"]["pytest"]["ini_options"]["markers"]]
    assert "-m" not in command or command[command.index("-m") + 1] in markers


@each("pytest", "docker", "kubectl", "sbatch")
def test_the_files_exist(command):
    assert [word for word in command if word.startswith(("tests/", "deploy/")) and not (ROOT / word).exists()] == []


def test_a_file_and_flags_say_the_same():
    _, several = commands(example("configuration.md", "--tasksets.train"))
    from_file = parse("serve", "--config", save("serve.toml", example("configuration.md", "[tasksets.train]")))
    assert from_file.tasksets == parse(*several[1:]).tasksets
    assert (from_file.inference_url, from_file.workers, from_file.timeout.rollout) == (ENGINE, 4, 600)


def test_the_guides_file_serves_both_splits():
    settings = parse("serve", "--config", save("serve.toml", example("running-a-server.md", "[tasksets.train]")))
    splits = {label: choice.options.get("split") for label, choice in settings.tasksets.items()}
    assert splits == {"train": None, "held-out": "test"}


def test_the_compose_override_gives_the_broker_settings_and_the_workers_the_file():
    services = yaml.safe_load(example("deploying.md", "services:"))["services"]
    assert services.keys() <= yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].keys()
    settings = read_settings(load("serve"), [], services["broker"]["environment"])
    [mount] = services["worker"]["volumes"]
    assert (settings.taskset.name, settings.timeout.rollout) == (f"{mount.split(':')[1]}/sums.py", 600)
