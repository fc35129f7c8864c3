"""Whisper with random weights, which needs no download, and checks of it on any platform."""

import asyncio
import json
import math
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import transformers

from omni_duplex.audio.files import decode_file
from omni_duplex.core.model import Recognition
from omni_duplex.core.settings import Transcription
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.engine.weights import Checkpoint, RandomWeights, Weights
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.checkpoint import WhisperCheckpoint
from omni_duplex.models.whisper.config import FRAMES_PER_S, Config
from omni_duplex.models.whisper.decoding import GreedyDecoder, Task
from omni_duplex.models.whisper.network import Network
from omni_duplex.models.whisper.slots import Slots
from omni_duplex.models.whisper.tokens import SCRIPT, make_up_tokens
from tests.support.priority import background, urgent

FIXTURES = Path(__file__).parents[1] / "fixtures"
TURBO = FIXTURES / "whisper-turbo-layout"
# Each window's length, that of its speech, and its prompt's tokens. Three rows are padded to four.
WINDOWS = (8, 0.5, 0), (8, 1, 201), (8, 0.7, 0), (12, 1.5, 5), (30, 2, 0)
# How far a log probability may lie from float32's. bfloat16 steps by 1/64 at these logits.
MARGINS = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def recording(name="minicpmo-traces/inputs/speech.wav"):
    return decode_file((FIXTURES / name).read_bytes(), RATE_HZ, 60, "file")


def layout(width, encoder_layers, decoder_layers, mel_bins=128, vocabulary=1867):
    """A config.json. Every size has heads of 64 channels, and an MLP four times as wide."""
    sizes = {"d_model": width, "num_mel_bins": mel_bins, "vocab_size": vocabulary}
    for part, layers in ("encoder", encoder_layers), ("decoder", decoder_layers):
        sizes[f"{part}_layers"], sizes[f"{part}_ffn_dim"] = layers, 4 * width
        sizes[f"{part}_attention_heads"] = width // 64
    return json.loads((TURBO / "config.json").read_text()) | sizes


def reference_model(raw):
    """transformers' model, on the meta device."""
    ids = dict.fromkeys(("pad", "bos", "eos", "decoder_start"), 0)
    config = transformers.WhisperConfig(**raw, **{f"{k}_token_id": v for k, v in ids.items()})
    with torch.device("meta"):
        return transformers.WhisperForConditionalGeneration(config).eval()


async def check_against_transformers(platform, width=128):
    """Windows that share batches, each against transformers' logits for it alone in float32.

    It returns the sizes of the batches.
    """
    raw = layout(width, 2, 2) | {"tie_word_embeddings": False}  # tied, it would repeat one token
    reference, random = reference_model(raw), RandomWeights(torch.device("cpu"))
    state = {
        name: random.read(name, tuple(each.shape)).float()
        for name, each in reference.state_dict().items()
    }
    for name in state:  # so that a token depends on its audio, its position and those before it
        if name.endswith(("encoder_attn.q_proj.weight", "conv2.weight")):
            state[name] *= 4
        elif name.startswith("model.decoder.embed_"):
            state[name] *= 2 ** round(math.log2(width) / 2)
    reference.load_state_dict(state, assign=True)
    source = Checkpoint("random", {name: each.detach for name, each in state.items()})
    network = Network(Weights(source, platform, platform.dtype), Config.parse(raw, {}))
    tokens, speech = make_up_tokens(raw["vocab_size"]), recording()
    slots = Slots(network, 0.5, max_sessions=len(WINDOWS))

    with closing(Scheduler(platform)) as scheduler:
        decoder = GreedyDecoder(WhisperCheckpoint(network, tokens), scheduler, slots)

        async def decode(index, window_s, speech_s, prompt_tokens):
            samples = speech[index * RATE_HZ :][: int(speech_s * RATE_HZ)]
            task = Task(list(tokens.language_ids), range(1, 1 + prompt_tokens))
            async with slots.sessions.take() as slot:
                hypothesis = await decoder.decode(samples, window_s, task, slot, ticket)
            return samples, window_s, task, hypothesis

        ticket = urgent(math.inf)  # never overdue, so the batches do not depend on the clock
        results = await asyncio.gather(*(decode(at, *each) for at, each in enumerate(WINDOWS)))
    for result in results:
        _compare(reference, state, tokens, *result, MARGINS[platform.dtype])
    return scheduler.batches


@torch.inference_mode()
def _compare(reference, state, tokens, samples, window_s, task, hypothesis, margin):
    extractor = transformers.WhisperFeatureExtractor(reference.config.num_mel_bins)
    mel = extractor(samples, sampling_rate=RATE_HZ, max_length=window_s * RATE_HZ).input_features
    # transformers takes only windows that fill its table of positions.
    frames, encoder = window_s * FRAMES_PER_S, reference.model.encoder
    table = state["model.encoder.embed_positions.weight"][:frames]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(table)
    encoder.config.max_source_positions = frames
    heard = encoder(torch.tensor(np.array(mel)))

    def logits(ids):
        return reference(encoder_outputs=heard, decoder_input_ids=torch.tensor([ids])).logits[0]

    first = logits([tokens.start])[0].log_softmax(-1)
    assert abs(first[tokens.no_speech] - math.log(hypothesis.no_speech_probability)) <= margin
    likeliest = first[list(tokens.language_ids.values())].max()
    assert likeliest - first[tokens.language_ids[hypothesis.language]] <= margin

    said = [*hypothesis.ids, *[tokens.end] * hypothesis.finished]
    prompt = [*task.context, tokens.start, *tokens.task(hypothesis.language, False)]
    scores = logits(prompt + said[:-1])[-len(said) :, : tokens.end + 1].log_softmax(-1)
    chosen = scores[range(len(said)), said]
    assert (scores.amax(-1) - chosen).max() <= margin, said
    assert abs(chosen.mean() - hypothesis.mean_log_probability) <= margin


async def check_script(model, tokens_per_s=4, copies=3):
    """Random weights hear the script in recordings that are transcribed at once, and time it."""
    speech = recording("questions/capital.wav")

    async def transcribe():
        parts = model.speech_to_text.transcribe_parts(
            speech, Transcription(), background(), translates=False, times_words=True
        )
        return Recognition.join([part async for part in parts])

    for heard in await asyncio.gather(*(transcribe() for _ in range(copies))):
        count = sum(len(each.token_ids) for each in heard.captions)
        assert count == math.ceil(tokens_per_s * len(speech) / RATE_HZ)
        assert heard.text and (SCRIPT * 9).strip().startswith(heard.text)
        words = [word for each in heard.captions for word in each.words]
        times_ms = [ms for word in words for ms in (word.start_ms, word.end_ms)]
        assert times_ms == sorted(times_ms)
        assert 0 <= times_ms[0] < times_ms[-1] <= 1000 * len(speech) / RATE_HZ
