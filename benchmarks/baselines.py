"""Whisper and a chat model through transformers, with random weights and fixed token counts."""

import json
import math
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_duplex.bench.clips import CLIP_RATE_HZ
from omni_duplex.bench.results import MS, Result
from omni_duplex.core.pcm import Samples

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
TOKENS_PER_S = 4  # of speech, as the server's Whisper is scripted
CHUNK_S = 30
_CONTROLS = (
    *("endoftext", "startoftranscript", *list(LANGUAGES)[:100], "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)
_TIMESTAMP_TOKENS = 1501  # they end the vocabulary

transformers.logging.set_verbosity_error()


def _on_device(auto_class: Any, config: Any) -> Any:
    with torch.device(DEVICE):
        return auto_class.from_config(config, dtype=DTYPE).eval()


class Whisper:
    """It is told the language, and writes no timestamps."""

    def __init__(self, folder: Path) -> None:
        sizes = json.loads((folder / "config.json").read_text())
        end = sizes["vocab_size"] - _TIMESTAMP_TOKENS - len(_CONTROLS)
        ids = {f"<|{name}|>": id_ for id_, name in enumerate(_CONTROLS, end)}
        special = {f"{name}_token_id": end for name in ("pad", "bos", "eos")}
        special["decoder_start_token_id"] = ids["<|startoftranscript|>"]
        config = transformers.WhisperConfig(**sizes, **special, begin_suppress_tokens=None)
        self.model = _on_device(transformers.AutoModelForSpeechSeq2Seq, config)
        self.model.generation_config = transformers.GenerationConfig(
            **special,
            suppress_tokens=list(range(end, sizes["vocab_size"])),  # so it never ends by itself
            is_multilingual=True,
            lang_to_id={"<|en|>": ids["<|en|>"]},
            task_to_id={"transcribe": ids["<|transcribe|>"]},
            no_timestamps_token_id=ids["<|notimestamps|>"],
        )
        self.extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        words = [*sorted(ByteLevel.alphabet()), *(f"Ġw{id_}" for id_ in range(end))][:end]
        self.tokenizer = transformers.WhisperTokenizer(
            vocab={word: id_ for id_, word in enumerate(words)} | ids,
            merges=[],
            pad_token="<|endoftext|>",
            additional_special_tokens=list(ids),
        )
        self.steps = 0  # of one window each
        self.model.proj_out.register_forward_hook(self._count)

    def _count(self, _module: object, _inputs: object, logits: torch.Tensor) -> None:
        self.steps += len(logits)

    def options(self, speech_s: float) -> Result:
        """One more step stands for the end token."""
        steps = math.ceil(TOKENS_PER_S * speech_s) + 1
        return {"language": "en", "task": "transcribe", "max_new_tokens": steps, "num_beams": 1}


def time_files(folder: Path, files: list[Samples], batch_sizes: list[int]) -> list[Result]:
    """The pipeline gets decoded samples, and cuts them into chunks that do not overlap."""
    whisper, runs = Whisper(folder), []
    pipeline = transformers.pipeline(
        "automatic-speech-recognition",
        model=whisper.model,
        tokenizer=whisper.tokenizer,
        feature_extractor=whisper.extractor,
        device=DEVICE,
    )

    def run(files: list[Samples], batch_size: int, speech_s: float) -> float:
        whisper.steps, began_s = 0, time.monotonic()
        cutting = {"chunk_length_s": CHUNK_S, "stride_length_s": 0, "batch_size": batch_size}
        pipeline(files, generate_kwargs=whisper.options(speech_s), **cutting)
        return time.monotonic() - began_s

    run(files[:1], batch_sizes[0], 1)
    for batch_size in batch_sizes:
        took_s = run(files, batch_size, CHUNK_S)
        runs.append({"batch_size": batch_size, "seconds": took_s, "decoder_steps": whisper.steps})
    return runs


@torch.inference_mode()
def time_turn(
    stt: Path, llm: Path, question: Samples, messages: list[Result], counts: dict[str, int]
) -> Result:
    """Milliseconds from the end of the question to its transcript, and to each count of tokens."""
    whisper, tokenizer = Whisper(stt), transformers.AutoTokenizer.from_pretrained(llm)
    config = transformers.AutoConfig.from_pretrained(llm)
    chat = _on_device(transformers.AutoModelForCausalLM, config)
    ends_s: list[float] = []

    def note_token(ids: torch.Tensor, _scores: object) -> torch.Tensor:
        ids[0, -1].item()  # waits for the device, as a reader of the token would
        ends_s.append(time.monotonic())
        return ids.new_zeros(1, dtype=torch.bool)

    def take_turn(tokens: int) -> dict[str, float]:
        began_s = time.monotonic()
        mel = whisper.extractor(
            question, sampling_rate=CLIP_RATE_HZ, return_tensors="pt", device=DEVICE
        ).input_features
        options = whisper.options(len(question) / CLIP_RATE_HZ)
        whisper.model.generate(mel.to(DEVICE, DTYPE), **options).tolist()
        ends_s[:] = [time.monotonic()]
        prompt = tokenizer.apply_chat_template(messages, return_tensors="pt").to(DEVICE)
        chat.generate(**prompt, max_new_tokens=tokens, stopping_criteria=[note_token])
        stages = {"transcript": 0, **counts}
        return {name: ends_s[n] - began_s for name, n in stages.items() if n <= tokens}

    take_turn(2)
    turns = [take_turn(max(counts.values())) for _ in range(3)]
    return {f"{name}_ms": round(MS * median(each[name] for each in turns)) for name in turns[0]}
