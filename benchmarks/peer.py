"""The peer, `verifiers`, in a venv of its own under the user's cache folder."""

import fcntl
import os
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.processes import ROOT, clean_environment
from envserver.workers.cache import cache_folder

VERSION = "0.4.0"
# The stand-in's generate route answers in the shape that this release of `renderers` reads.
REQUIREMENTS = (f"verifiers=={VERSION}", "renderers==0.1.12")
CACHE = cache_folder("benchmarks")
VENV = CACHE / f"verifiers-{VERSION}"
PYTHON = VENV / "bin" / "python"
TOKENIZER = VENV / "tokenizer"

# The peer's qwen3 renderer needs Qwen3's markers, and reports <|endoftext|> as missing while it is the unknown token.
_SAVE_TOKENIZER = """
import sys
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")])
tokenizer.add_special_tokens({"unk_token": "<unk>"})
tokenizer.save_pretrained(sys.argv[1])
"""


def install() -> None:
    """Install the peer from PyPI, with bytecode, and its tokenizer from the hub, unless that is already done."""
    VENV.parent.mkdir(parents=True, exist_ok=True)
    with (VENV.parent / "verifiers.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (VENV / "installed").exists():
            _install()
            (VENV / "installed").touch()


def _install() -> None:
    print(f"Installing verifiers {VERSION} into {VENV} (once, about 600 MB)", file=sys.stderr)
    venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--compile", *REQUIREMENTS], check=True)
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    subprocess.run([PYTHON, "-c", _SAVE_TOKENIZER, TOKENIZER], env=quiet, check=True)


def environment(scratch: Path) -> dict[str, str]:
    """The peer finds a taskset as a top-level module, so the folder of ours is on its path."""
    return clean_environment(scratch) | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks" / "contenders")]),
        "TOKENIZERS_PARALLELISM": "false",
        "PEER_TOKENIZER": str(TOKENIZER),
    }
