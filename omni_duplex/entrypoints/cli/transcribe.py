"""`omni-duplex transcribe`: audio files to text, with no server."""

import sys
from argparse import ArgumentParser, Namespace, _SubParsersAction

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints.cli.flags import LOADING_FLAGS, add_flags, deployment_of


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "print what is said in audio files"
    parser = commands.add_parser("transcribe", help=summary, description=summary)
    parser.add_argument("files", nargs="+", metavar="FILE", help="or - for standard input")
    parser.add_argument("--language", help="an ISO 639-1 code; else detected")
    parser.add_argument("--prompt", help="text that shows how names and terms are spelled")
    add_flags(parser, ("model", "stt", "platform", "dtype", *LOADING_FLAGS))
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    """A file that cannot be read does not stop the others, but the command then exits 1."""
    from omni_duplex import Omni  # here, so that `doctor` works when PyAV does not

    status = 0
    with Omni(**vars(deployment_of(arguments).model_options)) as omni:
        for file in arguments.files:
            audio = sys.stdin.buffer.read() if file == "-" else file
            try:
                heard = omni.transcribe(audio, language=arguments.language, prompt=arguments.prompt)
            except (OSError, Refused) as error:
                unread = isinstance(error, OSError) and f"Cannot read {file}: {error.strerror}."
                print(f"omni-duplex: {unread or error}", file=sys.stderr)
                status = 1
            else:
                label = f"{file}: " if len(arguments.files) > 1 else ""
                print(f"{label}{heard.text}", flush=True)
    return status
