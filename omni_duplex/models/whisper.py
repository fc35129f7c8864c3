"""Speech to text with Whisper, in short slices of work on the engine's device thread.

Whisper was trained on 30 s windows, and most turns are far shorter. A turn is first read through a
window that just fits it, and again through the full one only if that reading looks wrong.
"""

import re
import time
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from omni_duplex.core.errors import Refused, SetupError
from omni_duplex.core.model import Recognition
from omni_duplex.core.pcm import INPUT_RATE_HZ, Samples, silence
from omni_duplex.core.settings import Transcription, TurnDetection
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.precedence import SpareLimit
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.listener import Listener, VoiceDetector

FULL_WINDOW_S = 30
MIN_WINDOW_S = 8  # below this, short phrases are misheard or repeated
WINDOW_MARGIN_S = 2  # silence after the speech, which tells the decoder to stop
MIN_SAMPLES = INPUT_RATE_HZ // 20
SLICE_S = 0.02  # how long a transcription keeps the device thread before others get a turn
TURN_PATIENCE_S = 0.3
RECORDING_PATIENCE_S = 5.0  # for audio longer than a window, which no listener is waiting on
SPARE_WINDOWS_AT_ONCE = 2  # if all uploads took turns, none would finish before the last
MAX_TOKENS_PER_S = 14  # scripts with several tokens to a letter come close to this
MAX_PROMPT_TOKENS = 200
MAX_COMPRESSION_RATIO = 2.4
MIN_MEAN_LOG_PROBABILITY = -1.0
_REPEATED = re.compile(r"(.{2,}?)\1{2,}", re.DOTALL)

_Result = TypeVar("_Result")
_Steps = Generator[None, None, _Result]  # yields wherever other work may take the device


@dataclass(frozen=True)
class _Reading:
    text: str
    finished: bool
    mean_log_probability: float
    no_speech_probability: float

    @property
    def loops(self) -> bool:
        data = self.text.encode()
        return not self.finished or len(data) > MAX_COMPRESSION_RATIO * len(zlib.compress(data))

    @property
    def is_unsure(self) -> bool:
        return self.mean_log_probability < MIN_MEAN_LOG_PROBABILITY

    @property
    def is_invented(self) -> bool:
        return self.no_speech_probability > (0.6 if self.is_unsure or self.loops else 0.8)


def _windows(samples: Samples) -> Iterator[Samples]:
    """Pieces that fit a window, each cut at the quietest tenth of a second near its end."""
    step = INPUT_RATE_HZ // 10
    while len(samples) > FULL_WINDOW_S * INPUT_RATE_HZ:
        first, last = (FULL_WINDOW_S - 10) * INPUT_RATE_HZ, (FULL_WINDOW_S - 1) * INPUT_RATE_HZ
        energy = np.square(samples[first:last]).reshape(-1, step).sum(axis=1)
        cut = first + int(energy.argmin()) * step + step // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def _heads(attention: Any, states: Tensor) -> Tensor:
    """[positions, width] -> [1, heads, positions, width / heads]"""
    return states.view(1, len(states), attention.num_heads, -1).transpose(1, 2)


def _keys_and_values(attention: Any, states: Tensor) -> Tensor:
    """[positions, width] -> [2, 1, heads, positions, width / heads]"""
    return torch.stack([_heads(attention, p(states)) for p in (attention.k_proj, attention.v_proj)])


def _attend(attention: Any, states: Tensor, memory: Tensor, mask: Tensor | None = None) -> Any:
    queries = _heads(attention, attention.q_proj(states))
    mixed = F.scaled_dot_product_attention(queries, memory[0], memory[1], mask)
    return attention.out_proj(mixed.transpose(1, 2).reshape(states.shape))


def _feed_forward(layer: Any, states: Tensor) -> Any:
    return layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(states))))


class _Decoding:
    """The decoder's caches while it reads one window."""

    def __init__(self, network: Any, audio: list[Tensor]) -> None:
        self._network = network
        self._audio = audio  # keys and values, by layer
        self._past = [each[..., :0, :] for each in audio]

    def feed(self, ids: list[int]) -> Tensor:
        """The float32 logits [vocabulary] that follow `ids`."""
        decoder = self._network.model.decoder
        start, device = self._past[0].shape[-2], self._past[0].device
        states = decoder.embed_tokens(torch.tensor(ids, device=device))
        states = states + decoder.embed_positions.weight[start : start + len(ids)]
        mask = torch.ones(len(ids), start + len(ids), dtype=torch.bool, device=device).tril(start)
        for index, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(states)
            past = torch.cat([self._past[index], _keys_and_values(layer.self_attn, normed)], -2)
            self._past[index] = past
            states = states + _attend(layer.self_attn, normed, past, mask)
            normed = layer.encoder_attn_layer_norm(states)
            states = states + _attend(layer.encoder_attn, normed, self._audio[index])
            states = states + _feed_forward(layer, states)
        logits: Tensor = self._network.proj_out(decoder.layer_norm(states[-1:]))
        return logits[0].float()


class Transcriber:
    def __init__(
        self, name: str, scheduler: Scheduler, detector: VoiceDetector, dummy: bool = False
    ) -> None:
        """Load and warm up the Whisper checkpoint `name`, a hub id or a folder."""
        folder = fetch(name, ["*.json", "merges.txt", *([] if dummy else ["model*.safetensors"])])
        self._scheduler = scheduler
        self._detector = detector
        self._spare_windows = SpareLimit(SPARE_WINDOWS_AT_ONCE)
        self._device, self._dtype = scheduler.platform.device, scheduler.platform.dtype
        library: Any = transformers
        try:
            config = library.AutoConfig.from_pretrained(folder)
            if config.model_type != "whisper":
                raise ValueError(f"its model_type is {config.model_type!r}")
            self._features = library.WhisperFeatureExtractor.from_pretrained(folder)
            self._tokenizer = library.AutoTokenizer.from_pretrained(folder)
            rules = library.GenerationConfig.from_pretrained(folder).to_dict()
            kind = library.WhisperForConditionalGeneration
            network = kind(config) if dummy else kind.from_pretrained(folder, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise SetupError(f"--stt {name} is not a usable Whisper checkpoint: {error}") from error
        self._network = network.eval().to(self._device, self._dtype)
        # The decoder's layers are so small that quantizing would cost more than it saves.
        large = torch.nn.ModuleList([network.model.encoder, network.proj_out])
        network.model.encoder, network.proj_out = scheduler.platform.quantize(large).children()
        # An English-only checkpoint has no language or task tokens.
        self._languages = {tag[2:-2]: id_ for tag, id_ in rules.get("lang_to_id", {}).items()}
        self._end = self._id("<|endoftext|>")
        self._banned = torch.zeros(config.vocab_size, device=self._device)
        self._banned[self._end + 1 :] = -torch.inf  # control and timestamp tokens
        self._banned[rules.get("suppress_tokens") or []] = -torch.inf
        self._max_positions = config.max_target_positions
        warm_up = self._read(silence(INPUT_RATE_HZ // 4), MIN_WINDOW_S, Transcription())
        scheduler.call_now(lambda: list(warm_up))

    def check(self, options: Transcription) -> None:
        """Refuse a language that this checkpoint does not know."""
        if options.language and _language_code(options.language) not in (self._languages or ["en"]):
            message = f"The speech recogniser does not know the language {options.language!r}."
            raise Refused("invalid_value", f"{message} Use an ISO 639-1 code.", "language")

    async def transcribe(
        self, samples: Samples, options: Transcription, detection: TurnDetection | None = None
    ) -> Recognition:
        """Whisper invents words for noise, so it only gets audio that has speech in it."""
        self.check(options)
        listener = Listener(self._detector)
        for start in range(0, len(samples), INPUT_RATE_HZ):
            if (await listener.scan(samples[start : start + INPUT_RATE_HZ], detection)).has_speech:
                return Recognition(await self._read_speech(samples, options), options.language)
        return Recognition("", options.language)

    async def _read_speech(self, samples: Samples, options: Transcription) -> str:
        is_turn = len(samples) <= FULL_WINDOW_S * INPUT_RATE_HZ
        patience_s = TURN_PATIENCE_S if is_turn else RECORDING_PATIENCE_S
        texts = []
        for piece in _windows(samples):
            if len(piece) >= MIN_SAMPLES and piece.any():
                async with self._spare_windows.place():
                    steps = self._transcribe_window(piece, options)
                    texts.append(await self._run(steps, time.monotonic() + patience_s))
        return "".join(texts).strip()

    async def _run(self, steps: _Steps[str], deadline_s: float) -> str:
        def run_slice() -> str | None:
            until_s = time.monotonic() + SLICE_S
            try:
                while time.monotonic() < until_s:
                    next(steps)
            except StopIteration as stop:
                return str(stop.value)
            return None

        text: str | None = None
        while text is None:
            # Being late must not put all of a long job ahead of speech that is due now.
            text = await self._scheduler.call(run_slice, max(deadline_s, time.monotonic()))
        return text

    def _transcribe_window(self, samples: Samples, options: Transcription) -> _Steps[str]:
        fitting_s = -(-len(samples) // INPUT_RATE_HZ) + WINDOW_MARGIN_S
        window_s = min(max(fitting_s, MIN_WINDOW_S), FULL_WINDOW_S)
        reading = yield from self._read(samples, window_s, options)
        doubtful = reading.loops or reading.is_unsure
        if doubtful and window_s < FULL_WINDOW_S and not reading.is_invented:
            reading = yield from self._read(samples, FULL_WINDOW_S, options)
        if reading.is_invented:
            return ""
        return _REPEATED.sub(r"\1", reading.text) if reading.loops else reading.text

    def _read(self, samples: Samples, window_s: int, options: Transcription) -> _Steps[_Reading]:
        decoding = _Decoding(self._network, (yield from self._encode(samples, window_s)))
        opening = [*self._prompt_ids(options.prompt), self._id("<|startoftranscript|>")]
        probabilities = decoding.feed(opening).softmax(-1).cpu()
        no_timestamps = self._id("<|notimestamps|>")
        no_speech_probability = float(probabilities[no_timestamps - 1])  # its name varies
        pending = [*self._task_ids(options.language, probabilities), no_timestamps]
        budget = 8 + MAX_TOKENS_PER_S * len(samples) // INPUT_RATE_HZ
        budget = min(budget, self._max_positions - len(opening) - len(pending))
        ids: list[int] = []
        log_probability = 0.0
        while len(ids) < budget and pending != [self._end]:
            yield
            best = (decoding.feed(pending) + self._banned).log_softmax(-1).max(-1)
            pending = [int(best.indices)]
            ids += pending
            log_probability += float(best.values)
        text = self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)
        finished = pending == [self._end]
        return _Reading(text, finished, log_probability / len(ids), no_speech_probability)

    def _encode(self, samples: Samples, window_s: int) -> _Steps[list[Tensor]]:
        """The audio's keys and values for each decoder layer."""
        encoder = self._network.model.encoder
        mel = self._features(
            samples,
            sampling_rate=INPUT_RATE_HZ,
            max_length=window_s * INPUT_RATE_HZ,
            return_tensors="pt",
        ).input_features.to(self._device, self._dtype)  # [1, bins, 100 * window_s]
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel))))[0].T  # [50 * window_s, width]
        states = (states + encoder.embed_positions.weight[: len(states)]).contiguous()
        for layer in encoder.layers:
            yield
            normed = layer.self_attn_layer_norm(states)
            memory = _keys_and_values(layer.self_attn, normed)
            states = states + _attend(layer.self_attn, normed, memory)
            yield
            states = states + _feed_forward(layer, states)
        yield
        states = encoder.layer_norm(states)
        layers = self._network.model.decoder.layers
        return [_keys_and_values(layer.encoder_attn, states) for layer in layers]

    def _prompt_ids(self, prompt: str | None) -> list[int]:
        if not (prompt and prompt.strip()):
            return []
        tail = " " + prompt.strip()[-16 * MAX_PROMPT_TOKENS :].encode(errors="replace").decode()
        ids = self._tokenizer.encode(tail, add_special_tokens=False, split_special_tokens=True)
        words = [id_ for id_ in ids if id_ < self._end]
        return [self._id("<|startofprev|>"), *words[-MAX_PROMPT_TOKENS:]]

    def _task_ids(self, language: str | None, probabilities: Tensor) -> list[int]:
        if not self._languages:
            return []
        if language:
            return [self._languages[_language_code(language)], self._id("<|transcribe|>")]
        ids = list(self._languages.values())
        return [ids[int(probabilities[ids].argmax())], self._id("<|transcribe|>")]

    def _id(self, token: str) -> int:
        return int(self._tokenizer.convert_tokens_to_ids(token))


def _language_code(language: str) -> str:
    """'en-US' and 'EN' are both 'en'."""
    return re.split("[-_]", language.lower())[0]
