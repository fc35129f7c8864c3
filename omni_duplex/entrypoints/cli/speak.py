"""`omni-duplex speak`: text to an audio file, with no server."""

import sys
import warnings
from argparse import ArgumentParser, Namespace, _SubParsersAction
from dataclasses import replace
from pathlib import Path

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints.cli.flags import LOADING_FLAGS, add_flags, deployment_of


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "read text aloud into an audio file"
    parser = commands.add_parser("speak", help=summary, description=summary)
    add = parser.add_argument
    add("text", help="what to say, or - for standard input")
    add("-o", "--output", type=Path, default=Path("speech.wav"), help="its suffix sets the format")
    add("--voice", help="one of the model's voices")
    add("--language", help="picks a voice that speaks it, as in fr, pt-BR or French")
    add("--ref-audio", type=Path, metavar="FILE", help="a voice to clone")
    add("--speed", type=float, default=1.0, help="0.25 to 4")
    add("--seed", type=int)
    add(
        "--no-spoken-forms", dest="spoken_forms", action="store_false", help="leave $5 to the voice"
    )
    add_flags(parser, ("model", "tts", "platform", "dtype", *LOADING_FLAGS))
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    # Imported here so that `doctor` works when PyAV does not.
    from omni_duplex.entrypoints.omni import CUT_SHORT, LEFT_OUT, Omni, file_format_of

    options = replace(deployment_of(arguments).model_options, max_sessions=1)
    text, output = _text(arguments.text), arguments.output
    file_format_of(output)
    if not output.parent.is_dir():
        raise SetupError(f"Cannot write {output}: its folder does not exist.")
    names = "voice", "language", "ref_audio", "speed", "seed", "spoken_forms"
    choices = {name: vars(arguments)[name] for name in names}
    warnings.filterwarnings("ignore", f"{CUT_SHORT}|{LEFT_OUT}|No voice here")
    try:
        with Omni(**vars(options)) as omni:
            speech = omni.speak(text, **choices)
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if speech.is_cut_short:
        print(f"omni-duplex: {CUT_SHORT}.", file=sys.stderr)
    if speech.unmet_language:
        print(f"omni-duplex: {speech.unmet_language}", file=sys.stderr)
    if speech.left_out:
        print(f"omni-duplex: {LEFT_OUT}: {speech.left_out!r}", file=sys.stderr)
    try:
        speech.save(output)
    except OSError as error:
        raise SetupError(f"Cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {len(speech.samples) / speech.rate_hz:.1f} s of speech to {output}")
    return 0


def _text(argument: str) -> str:
    try:
        raw = sys.stdin.buffer.read() if argument == "-" else argument.encode()
        return raw.decode("utf-8-sig")
    except UnicodeError:
        raise SetupError("The text is not UTF-8.") from None
