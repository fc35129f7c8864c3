"""A reference clip as the Thinker and Code2Wav need it, worked out once per clip."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from omni_duplex.audio.files import MAX_REFERENCE_S, reference_clip
from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReferenceClip, Settings
from omni_duplex.engine.decoder_stage import Token, embedded
from omni_duplex.engine.hub import require
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.engine.workers import Workers, usable_cores
from omni_duplex.models.minicpmo import CODE2WAV_FOLDER
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE, RATE_HZ, FlowConfig
from omni_duplex.models.minicpmo.nn import spectra
from omni_duplex.models.minicpmo.options import SessionOptions
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStage

CODES_PER_S = 25
MAX_VOICE_FRAMES = int(MAX_REFERENCE_S * CODES_PER_S * FRAMES_PER_CODE)
_REFERENCE_TOKENS_PER_S = 10
TYPICAL_VOICE_S = 6
SPEAKER_FILE = f"{CODE2WAV_FOLDER}/campplus.onnx"
_TOKENIZER_FILE = f"{CODE2WAV_FOLDER}/speech_tokenizer_v2_25hz.onnx"
_NETWORK_THREADS = 4
_REMEMBERED_VOICES = 256  # each at most 1.3 MB on the device


class Identity(NamedTuple):
    codes: Sequence[int]
    speaker: Tensor  # [192]


@dataclass(frozen=True)
class VoicePrompt:
    digest: str
    identity: Identity
    mel: Tensor  # [2 * codes, bins]
    reference: Sequence[Token]  # for the Thinker's prompt


class VoiceNetworks:
    """The speech tokenizer and the speaker network, on the host. Inputs go by position."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = _open_network(folder / _TOKENIZER_FILE)
        self._speaker = _open_network(folder / SPEAKER_FILE)

    def __call__(self, samples: Samples) -> Identity:
        mel = spectra.whisper_mel(samples, 128)[None].numpy()
        codes = _run(self._tokenizer, mel, np.array([mel.shape[2]], np.int32))
        speaker = _run(self._speaker, spectra.speaker_fbank(samples)[None].numpy())
        return Identity(codes.flatten().tolist(), torch.from_numpy(speaker[0]))


def count_reference_tokens(clip: ReferenceClip) -> int:
    return -(-len(clip.samples_16k) * _REFERENCE_TOKENS_PER_S // RATE_HZ)


def _open_network(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _NETWORK_THREADS
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    file = str(require(path))
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the library's errors share no narrower base
        raise SetupError(f"{path} is not a usable ONNX network: {error}") from error


def _run(network: onnxruntime.InferenceSession, *inputs: np.ndarray) -> np.ndarray:
    names = [each.name for each in network.get_inputs()]
    return np.asarray(network.run(None, dict(zip(names, inputs, strict=True)))[0])


def make_up_identity(config: FlowConfig, samples: Samples) -> Identity:
    """For random weights: as many codes as the real tokenizer would give."""
    random = np.random.default_rng(len(samples))
    codes = random.integers(config.codes, size=len(samples) * CODES_PER_S // RATE_HZ)
    speaker = random.standard_normal(config.speaker_size, np.float32)
    return Identity(codes.tolist(), torch.from_numpy(speaker))


def make_up_clip() -> ReferenceClip:
    random = np.random.default_rng(0)
    rates = RATE_HZ, OUTPUT_RATE_HZ
    noises = (0.1 * random.standard_normal(TYPICAL_VOICE_S * hz, np.float32) for hz in rates)
    return ReferenceClip("made up", *noises)


def read_clip(path: Path) -> ReferenceClip:
    try:
        return reference_clip(require(path).read_bytes(), str(path))
    except Refused as refusal:
        raise SetupError(refusal.message) from refusal


class Voices:
    def __init__(
        self,
        scheduler: Scheduler,
        audio: AudioStage,
        identify: Callable[[Samples], Identity],
        default: ReferenceClip,
    ) -> None:
        self.default = default
        self._scheduler = scheduler
        self._audio = audio
        self._identify = identify
        self._workers = Workers(
            max(usable_cores() // _NETWORK_THREADS, 2), "voices", scheduler.policy
        )
        self._known: OrderedDict[str, VoicePrompt] = OrderedDict()  # least recently used first
        # By digest and priority: a session must not wait for work at the back of a queue.
        self._preparing: WeakValueDictionary[tuple[str, Priority], asyncio.Lock] = (
            WeakValueDictionary()
        )

    def clip_in_prompt(self, settings: Settings) -> ReferenceClip | None:
        has_default = SessionOptions.of(settings).voice_in_prompt
        return settings.voice.reference or (self.default if has_default else None)

    async def get(self, clip: ReferenceClip | None, ticket: Ticket) -> VoicePrompt:
        """Those who ask for a clip at the same time share the work."""
        clip = clip or self.default
        async with self._preparing.setdefault((clip.digest, ticket.priority), asyncio.Lock()):
            voice = self._known.pop(clip.digest, None) or await self._prepare(clip, ticket)
            self._known[clip.digest] = voice
        if len(self._known) > _REMEMBERED_VOICES:
            self._known.popitem(last=False)
        return voice

    def close(self) -> None:
        self._workers.close()

    async def _prepare(self, clip: ReferenceClip, ticket: Ticket) -> VoicePrompt:
        identity, mel, thinker_mel = await self._workers.run(partial(self._analyse, clip), ticket)
        encode = partial(self._audio.encode_reference, thinker_mel)
        reference = await self._scheduler.call(encode, ticket.renewed())
        return VoicePrompt(clip.digest, identity, mel, embedded(reference))

    def _analyse(self, clip: ReferenceClip) -> tuple[Identity, Tensor, Tensor]:
        codes, speaker = self._identify(clip.samples_16k)
        codes = codes[: MAX_VOICE_FRAMES // FRAMES_PER_CODE]
        mel = spectra.vocoder_mel(clip.samples_24k)
        frames = torch.arange(len(codes) * FRAMES_PER_CODE).clamp(max=len(mel) - 1)
        return Identity(codes, speaker), mel[frames], spectra.reference_mel(clip.samples_16k)
