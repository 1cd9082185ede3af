"""The manual and Compose start the engines with flags that the suite has run them with."""

import itertools

import pytest
import yaml

from tests.docs.manual import ROOT, example
from tests.engines import real

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["vllm"]["command"]
PLACES = {"--host", "--port", "--model-path"}


def flags(words):
    """Return each flag with its value, or with None if it takes none."""
    pairs = itertools.pairwise([*map(str, words), "--"])
    found = {(flag, None if value.startswith("--") else value) for flag, value in pairs if flag.startswith("--")}
    return {(flag, value) for flag, value in found if flag not in PLACES}


@pytest.mark.parametrize(
    ("command", "as_tested"),
    [
        (example("engine-setup.md", "vllm serve"), real.vllm_command),
        (example("training.md", "vllm serve"), real.vllm_command),
        (COMPOSE, real.vllm_command),
        (example("engine-setup.md", "sglang serve"), real.sglang_command),
    ],
    ids=["reference", "guide", "compose", "sglang"],
)
def test_every_flag_has_met_the_real_engine(command, as_tested):
    given = flags(command.split())
    assert "--tool-call-parser" in dict(given)
    assert given <= flags(as_tested("model", 512)[0])
