"""Reads a `--taskset.data` file that is not a table with a header."""

import json
from pathlib import Path

from envserver import ConfigError


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"--taskset.data: cannot read {path.absolute()}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"--taskset.data: {path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
