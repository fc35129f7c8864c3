"""The `omni-duplex` command. Nothing here imports torch until a command needs a model."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from omni_duplex import __version__
from omni_duplex.bench import cli as bench
from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.entrypoints.cli import doctor, download, serve, speak, transcribe

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("omni-duplex", description="A server for full-duplex speech models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_command(commands)
    speak.add_command(commands)
    transcribe.add_command(commands)
    download.add_command(commands)
    doctor.add_command(commands)
    bench.add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (SetupError, Refused) as error:
        print(f"omni-duplex: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
