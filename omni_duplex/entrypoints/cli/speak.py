"""`omni-duplex speak`: text to an audio file, with no server."""

import asyncio
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, _SubParsersAction
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

import numpy as np

from omni_duplex.core.errors import SetupError, SpeechCutShort
from omni_duplex.core.model import SpeechRequest, TextToSpeech
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReadAloud, Sampling, Voice
from omni_duplex.core.splitter import has_speech
from omni_duplex.entrypoints.cli.flags import add_flags, deployment_of

if TYPE_CHECKING:
    from omni_duplex.audio.encoders import FileFormat


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "read text aloud into an audio file"
    parser = commands.add_parser("speak", help=summary, description=summary)
    add = parser.add_argument
    add("text", help="what to say, or - for standard input")
    add("-o", "--output", type=Path, default=Path("speech.wav"), help="its suffix sets the format")
    add("--voice", help="one of the model's voices")
    add("--ref-audio", type=Path, metavar="FILE", help="a voice to clone")
    add("--speed", type=float, default=1.0, help="0.25 to 4")
    add("--seed", type=int)
    add("--model", default=SUPPRESS, help="cascade (default), or a MiniCPM-o hub id or folder")
    add_flags(parser, ("tts", "platform", "dtype", "load_format"))
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    # Imported here so that `doctor` works when PyAV does not.
    from omni_duplex.audio.encoders import encode_file
    from omni_duplex.audio.files import reference_clip
    from omni_duplex.entrypoints.speech.names import resolve_voice
    from omni_duplex.models import registry

    options = replace(deployment_of(arguments).model_options, max_sessions=1)
    text, file_format = _text(arguments.text), _file_format(arguments.output)
    if not 0.25 <= arguments.speed <= 4:
        raise SetupError("--speed must be between 0.25 and 4.")
    try:
        clip_file = arguments.ref_audio and arguments.ref_audio.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {arguments.ref_audio}: {error.strerror}.") from None
    clip = None if clip_file is None else reference_clip(clip_file, str(arguments.ref_audio))

    with closing(registry.load(options, "text_to_speech")) as model:
        if clip and not model.capabilities.clones_voices:
            raise SetupError(f"{model.name} cannot clone a voice. Leave out --ref-audio.")
        voice = Voice(resolve_voice(model.voices, arguments.voice), clip, arguments.speed)
        request = SpeechRequest(ReadAloud(text), voice, Sampling(seed=arguments.seed))
        samples = asyncio.run(_speak(model.text_to_speech, request))
    try:
        arguments.output.write_bytes(encode_file(samples, file_format))
    except OSError as error:
        raise SetupError(f"Cannot write {arguments.output}: {error.strerror}.") from None
    print(f"Wrote {len(samples) / OUTPUT_RATE_HZ:.1f} s of speech to {arguments.output}")
    return 0


def _text(argument: str) -> str:
    try:
        raw = sys.stdin.buffer.read() if argument == "-" else argument.encode()
        text = raw.decode("utf-8-sig")
    except UnicodeError:
        raise SetupError("The text is not UTF-8.") from None
    if not has_speech(text):
        raise SetupError("The text has nothing to speak.")
    return text


def _file_format(output: Path) -> "FileFormat":
    from omni_duplex.audio.encoders import FileFormat

    suffix = output.suffix.lower().removeprefix(".").replace("ogg", "opus")
    if suffix not in get_args(FileFormat):
        raise SetupError(f"{output} must end in one of .{', .'.join(get_args(FileFormat))}.")
    if not output.parent.is_dir():
        raise SetupError(f"Cannot write {output}: its folder does not exist.")
    return cast(FileFormat, suffix)


async def _speak(model: TextToSpeech, request: SpeechRequest) -> Samples:
    pieces = [silence(0)]
    try:
        async for chunk in model.speak(request, Ticket.issue(Priority.BACKGROUND)):
            pieces.append(chunk.samples)
    except SpeechCutShort:
        print("omni-duplex: the speech reached its length budget and was cut.", file=sys.stderr)
    return np.concatenate(pieces)
