"""The `envserver` command."""

import io
import os
import sys
from collections.abc import Sequence

from envserver._cli.commands import COMMANDS, load
from envserver._cli.terminal import one_line
from envserver.protocol.errors import EnvServerError
from envserver.workers.errors import ConfigError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot show
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `envserver list | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ConfigError, EnvServerError, OSError) as error:
        print(f"error: {one_line(str(error) or type(error).__name__)}", file=sys.stderr)
        return 1
    return status


def _dispatch(argv: Sequence[str]) -> int:
    name, *words = argv or ["--help"]
    if name in ("-h", "--help"):
        commands = (f"  {command:15}{summary}" for command, (_, summary) in COMMANDS.items())
        print("usage: envserver COMMAND [OPTIONS]\n", *commands, sep="\n")
        print("\n`envserver COMMAND --help` lists a command's options, and `envserver --version` gives the version.")
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"envserver {version('envserver')}")
        return 0
    return _run(name, words)


def _run(name: str, words: Sequence[str]) -> int:
    # Imported here, so that --help and --version answer at once, and Ctrl-C is caught while these load.
    from envserver._cli.parsing.help import command_help
    from envserver._cli.parsing.settings import read_settings
    from envserver.workers import logs
    from envserver.workers.options import nearest

    if name not in COMMANDS:
        raise ConfigError(f"unknown command {name!r}; {nearest(name, COMMANDS)}")
    command = load(name)
    if "-h" in words or "--help" in words:
        print(command_help(name, command))
        return 0
    logs.configure()
    return command.run(read_settings(command, words, os.environ)) or 0
