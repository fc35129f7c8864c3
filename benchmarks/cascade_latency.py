"""The default cascade on a CPU: end of turn to first audio, gaps in playback, and memory.

    omni-duplex serve &
    python benchmarks/cascade_latency.py --pid $!

The server must run on this machine with the models named here. The baseline runs the same models
in this process, one after another, through transformers and stock Piper: warmed up, in float32,
on every core, told the language, and done when its first sentence has audio. Both sides get the
same audio and instructions and write 20 greedy tokens. The server's times include the socket.

A turn is timed in both ways that it can end. `detected`: from sending the append in which the
server's detector ends it, after 500 ms of silence that the server may already work in. `committed`:
from a client's commit right after the last word. Exits 1 if a goal is missed.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from statistics import median

import numpy as np
import psutil
import torch
import transformers
from piper import PiperVoice, SynthesisConfig
from talking import INSTRUCTIONS, Talker, Turn

from omni_duplex.audio.resample import resample
from omni_duplex.bench.clips import CLIP_RATE_HZ
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.models import ModelOptions, registry
from omni_duplex.models.cascade.options import DEFAULT_LLM, DEFAULT_STT, DEFAULT_TTS

QUESTIONS = (
    "Why is the sky blue?",
    "How do airplanes stay in the air?",
    "Can you tell me about the Roman Empire?",
    "What should I see when I visit London?",
    "How does a refrigerator keep food cold?",
)
REPLY_TOKENS, LONG_REPLY_TOKENS = 20, 60
LONG_REPLIES = 2
MIN_SPEED_UP, MAX_MEMORY_GB = 3, 4


class Baseline:
    def __init__(self, stt: str, llm: str, tts: str) -> None:
        self.voice = PiperVoice.load(registry.download(ModelOptions(tts)))
        self._processor = transformers.WhisperProcessor.from_pretrained(stt)
        self._whisper = transformers.WhisperForConditionalGeneration.from_pretrained(stt)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(llm)
        self._llm = transformers.AutoModelForCausalLM.from_pretrained(llm, dtype=torch.float32)

    @torch.inference_mode()
    def first_audio_s(self, clip: Samples) -> float:
        samples = resample(clip, OUTPUT_RATE_HZ, CLIP_RATE_HZ)
        began_s = time.monotonic()
        features = self._processor(samples, sampling_rate=CLIP_RATE_HZ, return_tensors="pt")
        heard = self._whisper.generate(features.input_features, language="en")
        text = self._processor.decode(heard[0], skip_special_tokens=True).strip()
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
        prompt = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = self._llm.generate(**prompt, max_new_tokens=REPLY_TOKENS, do_sample=False)
        reply = self._tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], True)
        next(iter(self.voice.synthesize(reply)))
        return time.monotonic() - began_s


def ask_aloud(voice: PiperVoice, text: str) -> Samples:
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.5)
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, steady)])
    samples = resample(samples, voice.config.sample_rate, OUTPUT_RATE_HZ)
    return np.concatenate([silence(OUTPUT_RATE_HZ // 2), samples])


async def take_turn(url: str, clip: Samples, detected: bool, max_tokens: int) -> Turn:
    """The first turn of a new session."""
    async with Talker.connect(Target(url), max_tokens, commits=not detected) as talker:
        turn = await talker.take_turn(clip)
    await asyncio.sleep(0.5)  # the server comes to rest before anything else is timed
    return turn


async def fill_contexts(url: str, sessions: int) -> None:
    """Every session at once holds a nearly full context and speaks."""

    async def fill() -> None:
        async with Realtime.connect(url, {"max_output_tokens": REPLY_TOKENS}) as client:
            await client.ask("Sum this up. " + "The river runs past the old mill. " * 180)
            async for _ in client.until("response.done"):
                pass

    await asyncio.gather(*(fill() for _ in range(sessions)))


async def watch_memory(server: psutil.Process, samples_gb: list[float]) -> None:
    family = [server, *server.children(recursive=True)]
    while True:
        samples_gb.append(sum(each.memory_info().rss for each in family) / 1e9)
        await asyncio.sleep(0.1)


async def measure(arguments: argparse.Namespace) -> dict[str, object]:
    url, memory_gb = arguments.url, []
    baseline = Baseline(arguments.stt, arguments.llm, arguments.tts)
    clips = [ask_aloud(baseline.voice, question) for question in QUESTIONS]
    baseline.first_audio_s(clips[0])
    watcher = asyncio.create_task(watch_memory(psutil.Process(arguments.pid), memory_gb))
    baseline_s, detected, committed, long = [], [], [], []
    for clip in clips:
        baseline_s.append(baseline.first_audio_s(clip))
        detected.append(await take_turn(url, clip, True, REPLY_TOKENS))
        committed.append(await take_turn(url, clip, False, REPLY_TOKENS))
        print(
            f"baseline {baseline_s[-1]:.2f} s",
            detected[-1],
            committed[-1],
            sep="\n",
            file=sys.stderr,
        )
    for clip in clips[:LONG_REPLIES]:
        long.append(await take_turn(url, clip, True, LONG_REPLY_TOKENS))
        print(long[-1], file=sys.stderr)
    talking_gb = max(memory_gb)
    await fill_contexts(url, arguments.fill)
    watcher.cancel()

    times_s = {
        "baseline": baseline_s,
        "detected": [turn.first_audio_s for turn in detected],
        "committed": [turn.first_audio_s for turn in committed],
    }
    medians_s = {name: median(each) for name, each in times_s.items()}
    leads_s = [lead for turn in (*detected, *committed, *long) for lead in turn.leads_s]
    return {
        "version": 1,
        "models": [arguments.stt, arguments.llm, arguments.tts],
        "cores": os.cpu_count(),
        "reply_tokens": [turn.output_tokens for turn in detected],
        "first_audio_ms": {name: [round(1000 * s) for s in each] for name, each in times_s.items()},
        "median_ms": {name: round(1000 * each) for name, each in medians_s.items()},
        "speed_up": {
            name: round(medians_s["baseline"] / medians_s[name], 2)
            for name in ("detected", "committed")
        },
        "replies_played": 2 * len(clips) + len(long),
        "gaps": sum(lead < 0 for lead in leads_s),
        "smallest_lead_ms": round(1000 * min(leads_s)),
        "memory_gb": round(talking_gb, 2),
        "filled_sessions": arguments.fill,
        "peak_memory_gb": round(max(memory_gb), 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--pid", type=int, required=True, help="the server's process")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--stt", default=DEFAULT_STT)
    parser.add_argument("--llm", default=DEFAULT_LLM)
    parser.add_argument("--tts", default=DEFAULT_TTS)
    parser.add_argument("--fill", type=int, default=4, help="sessions to fill, for peak memory")
    transformers.logging.set_verbosity_error()
    result = asyncio.run(measure(parser.parse_args()))
    print(json.dumps(result))
    fast = min(result["speed_up"].values()) >= MIN_SPEED_UP
    return 0 if fast and not result["gaps"] and result["peak_memory_gb"] < MAX_MEMORY_GB else 1


if __name__ == "__main__":
    sys.exit(main())
