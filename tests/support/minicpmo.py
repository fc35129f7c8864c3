"""The tiny MiniCPM-o checkpoint, and replays of what the authors' code computed on it.

A replay drives a real `Dialogue` and watches the work items that pass through the scheduler.
"""

import contextvars
import json
import time
import wave
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from omni_duplex.core import settings as core
from omni_duplex.engine.cache.kv_cache import BatchShape, Row
from omni_duplex.engine.decoder_stage import ExtendRequest, look_up
from omni_duplex.engine.graphs import Graphs
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo.options import SessionOptions
from omni_duplex.models.minicpmo.session.conversation import MiniCpmConversation
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.minicpmo.stages import images
from omni_duplex.models.minicpmo.stages.code2wav import OVERLAP_SAMPLES, Chunk
from omni_duplex.models.minicpmo.stages.talker import TalkerRequest
from omni_duplex.models.minicpmo.stages.voices import Identity
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.frame_queue import Frame
from tests.support.marks import hardware_marks
from tests.support.priority import urgent

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY, TRACES = FIXTURES / "minicpmo-tiny", FIXTURES / "minicpmo-traces"
LAYOUT = FIXTURES / "minicpmo-layout"  # the full-size model's configuration, without weights
RUNS = sorted(path.stem for path in TRACES.glob("*.json") if path.stem[:6] in ("duplex", "window"))
GREEDY = core.Sampling(temperature=0, talker_temperature=0)

PLATFORMS = [
    pytest.param("cpu", marks=pytest.mark.cpu),
    pytest.param("cuda", marks=hardware_marks(res={"cuda": ["H100", "H800", "B200"]}, num_cards=1)),
    pytest.param("npu", marks=hardware_marks(res={"npu": "A3"}, num_cards=1)),
]

# The largest absolute differences that the traces' README allows in float32.
MEL, AUDIO, IMAGE, LOGITS, HIDDEN = 5e-4, 3e-4, 2e-4, 2e-3, 3e-4
CONDITION, TALKER_LOGITS, FLOW_MEL, PITCH, WAVEFORM = 1e-4, 5e-4, 2e-4, 5e-3, 5e-3

_watched = contextvars.ContextVar("watched", default=None)


@cache
def tiny_model(platform="cpu"):
    """Loaded once per process and never closed."""
    return load_tiny(platform)


def load_tiny(platform="cpu", **options):
    """With the traces' noise: their table for the flow, and none for the vocoder."""
    options = {"dtype": "float32", "max_sessions": 12, "max_context": 2048, **options}
    model = load_model(ModelOptions(str(TINY), platform, **options))
    stages = model.conversations.stages
    networks, scheduler = stages.speech.code2wav.networks, stages.scheduler
    noise = arrays("code2wav")["flow_noise"].T
    networks.flow_noise[: len(noise)] = noise
    networks.source_noise.zero_()
    submit = scheduler.submit

    async def watching_submit(stage, item, ticket):
        result = await submit(stage, item, ticket)
        comes_again = isinstance(item, ExtendRequest) and len(result.proposals) < len(item.steps)
        if (log := _watched.get()) is not None and not comes_again:
            log.append((item, result))
        return result

    scheduler.submit = watching_submit
    return model


def answer_every_utterance(monkeypatch, model, units=6):
    """Left to decide, random weights mostly listen. This makes them answer, for so many units."""
    stages, step = model.conversations.stages, MiniCpmConversation.step
    swap, run = {stages.tokens.turn_eos: stages.tokens.chunk_eos}, stages.thinker.run
    unanswered = set()

    def never_ending(items):
        return [
            each._replace(proposals=[swap.get(t, t) for t in each.proposals]) for each in run(items)
        ]

    async def polite_step(conversation, frame, *arguments):
        if has_speech := await frame.has_speech():
            unanswered.add(conversation)
        elif conversation in unanswered:
            unanswered.remove(conversation)
            conversation.request_start()
        is_silent = not (conversation._response or conversation._dialogue.policy.start_owed)
        frame.force_listen |= has_speech and is_silent
        return replace(await step(conversation, frame, *arguments), max_frames=units)

    monkeypatch.setattr(stages.thinker, "run", never_ending)
    monkeypatch.setattr(MiniCpmConversation, "step", polite_step)


def watch():
    """A list that receives (item, result) for all work that this task submits from now on."""
    _watched.set(log := [])
    return log


def of_kind(log, kind):
    return [(item, result) for item, result in log if isinstance(item, kind)]


@cache
def arrays(name):
    return load_file(TRACES / f"{name}.safetensors")


def record(name):
    return json.loads((TRACES / f"{name}.json").read_text())


@cache
def speech():
    with wave.open(str(TRACES / "inputs/speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def close_to(actual, expected, tolerance):
    actual = torch.as_tensor(actual).float().cpu()
    torch.testing.assert_close(actual, expected.float(), atol=tolerance, rtol=0)


async def traced_voice(stages):
    """The default clip with the traces' own prompt mel, which came from another resampler."""
    stored, clip = arrays("voice"), replace(stages.voices.default, digest="traced")
    prepared = await stages.voices.get(clip, urgent())
    identity = Identity(stored["prompt_tokens"].tolist(), stored["speaker_embedding"])
    object.__setattr__(prepared, "identity", identity)
    object.__setattr__(prepared, "mel", stored["prompt_mel"])
    return clip


def trace_settings(trace, clip):
    given, opening = trace["settings"], None
    if text := given.get("seeded_text"):
        opening = core.ReadAloud(text) if given.get("base_tts_prefix") else core.UserMessage(text)
    return core.Settings(
        instructions=core.Instructions(given["system_prompt"]),
        opening=opening,
        voice=core.Voice(reference=clip if given["reference_audio_in_prompt"] else None),
        turn_detection=None,
        sampling=GREEDY,
        duplex=core.Duplex(
            model_decides=True,
            force_listen_count=given["force_listen_count"],
            silence_gate=False,
        ),
        model_options=SessionOptions(
            voice_in_prompt=False,
            early_audio=False,
            max_new_speak_tokens_per_chunk=given["max_tokens_per_unit"],
            **given.get("window", {}),
        ),
    )


def trace_samples(trace, index):
    start = trace["input"]["start_sample"] + 16000 * index
    return speech()[start : start + 16000]


def trace_frames(unit):
    """Each frame's file and its slice limit."""
    files, slices = unit.get("frames", []), unit.get("max_slice_nums")
    slices = slices if isinstance(slices, list) else [slices] * len(files)
    return [((TRACES / file).read_bytes(), n) for file, n in zip(files, slices, strict=True)]


def plain_ids(tokens):
    return [token if isinstance(token, int) else -1 for token in tokens]


async def replay(model, name, pause=None):
    """Run a duplex trace and assert everything that it recorded. `pause` is awaited per unit."""
    stages, trace = model.conversations.stages, record(name)
    settings, slot = trace_settings(trace, await traced_voice(stages)), stages.take_slot()
    dialogue = Dialogue(stages, slot, settings)
    dialogue.policy.start_owed = False  # the authors force no start, even behind the TTS prefix
    try:
        await dialogue.prepare(settings, urgent())
        assert plain_ids(dialogue.context.tokens) == [max(id_, -1) for id_ in trace["prompt_ids"]]
        for expected in trace["units"]:
            await _replay_unit(stages, dialogue, settings, name, trace, expected)
            if pause:
                await pause()
        choices = [token for unit in trace["units"] for token in unit["sampler_choices"]]
        assert list(dialogue.history) == [c for c in choices if c != stages.tokens.chunk_eos]
    finally:
        dialogue.end_speech()
        stages.release_slot(slot)


async def _replay_unit(stages, dialogue, settings, name, trace, expected):
    index, stored, log = expected["index"], arrays(name), watch()
    tiles = [images.cut_tiles(*frame, stages.config.vision) for frame in trace_frames(expected)]
    unit, ticket = Frame(trace_samples(trace, index)), urgent(time.monotonic())
    before = len(dialogue.context.tokens)
    outcome = await dialogue.run_unit(unit, settings, None, ticket, tiles)
    if outcome.ends_turn:
        outcome.samples = np.concatenate([outcome.samples, await dialogue.finish_turn(ticket)])

    ids = [max(id_, -1) for id_ in expected["input_ids"] + expected["fed_ids"]]
    assert plain_ids(dialogue.context.tokens[before:]) == ids, f"{name}, unit {index}"
    got = outcome.is_listen, outcome.ends_turn, outcome.text
    assert got == (expected["is_listen"], expected["end_of_turn"], expected["text"])

    head, key = stages.thinker.vocabulary.head, f"u{index:02}"
    steps = of_kind(log, ExtendRequest)
    logits = []
    for request, result in steps:
        # A second step follows a guess, and counts if the guess was right.
        states = result.hidden[len(result.hidden) - len(request.steps) :]
        logits += head(states[: 1 + (expected["fed_ids"][0] == request.tokens[-1])])
    # A forced unit feeds its listen token along with the audio.
    first = logits[0] if logits else head(torch.cat([each.hidden for _, each in steps])[-2])
    close_to(first, stored["first_logits"][index], LOGITS)
    if not outcome.is_listen:
        close_to(torch.stack(logits), stored[f"{key}.step_logits"], LOGITS)
        _check_speech(stages, expected, stored, key, log, outcome)

    await dialogue.slide_window(urgent())
    assert len(dialogue.context.tokens) == expected["kv_length"]
    if memory := expected.get("previous_ids"):
        at = trace["prompt_ids"].index(stages.tokens.id("<|audio_end|>"))
        assert dialogue.context.tokens[at : at + len(memory)] == memory


def _check_speech(stages, expected, stored, key, log, outcome):
    talker, wanted = stages.speech.talker.talker, expected["talker"]
    ((utterance, drawn),) = of_kind(log, TalkerRequest)
    assert [word.table_row for word in outcome.words] == wanted["token_ids"]
    assert utterance.cached_len == wanted["start_position"]
    assert bool(utterance.blocked_draws) == wanted["end_code_blocked"]
    assert drawn[: len(wanted["sampled"])] == wanted["sampled"]
    close_to(embed_inputs(talker, utterance.inputs), stored[f"{key}.talker_condition"], CONDITION)
    if (hidden := stored.get(f"{key}.thinker_hidden")) is not None:
        close_to(
            torch.stack([word.hidden.rows[word.hidden.row] for word in outcome.words]),
            hidden,
            HIDDEN,
        )

    chunks = of_kind(log, Chunk)
    padding = [OVERLAP_SAMPLES * (chunk.is_first and not chunk.is_last) for chunk, _ in chunks]
    assert [
        {"codes": list(chunk.codes), "last": chunk.is_last, "samples": len(out.samples) + zeros}
        for (chunk, out), zeros in zip(chunks, padding, strict=True)
    ] == expected["code2wav_calls"]
    if (pcm := stored.get(f"{key}.pcm")) is not None:
        zeros = len(pcm) - len(outcome.samples)
        assert not pcm[:zeros].any()
        close_to(outcome.samples, pcm[zeros:] / 32767, WAVEFORM)


def embed_inputs(talker, inputs):
    device = talker.platform.device
    hidden = look_up(
        talker.platform, talker.no_hidden, [each.hidden or 0 for each in inputs], len(inputs)
    )
    rows = torch.tensor([each.table_row for each in inputs], device=device)
    has_hidden = torch.tensor([each.hidden is not None for each in inputs], device=device)
    return talker.embed_inputs(rows, has_hidden, hidden)


def spy(monkeypatch, stage):
    """The outputs of each of the stage's graphs, by the name of its function."""
    outputs, run = {}, stage._graphs.run

    def recording(function, *arguments):
        outputs[function.__name__] = run(function, *arguments)
        return outputs[function.__name__]

    monkeypatch.setattr(stage._graphs, "run", recording)
    return outputs


async def talker_pass(stages, rows, pages):
    """The Talker's hidden states for input rows [T, C], all in one eager pass."""
    stage = stages.speech.talker
    shape = BatchShape(1, len(rows), len(rows), len(pages))
    layout = stage.pool.batch_metadata([Row(pages, 0, len(rows))], shape, causal=True)

    def run():
        plan = Graphs(stage.talker.platform).plan(layout)
        return stage.talker.decoder(rows.to(plan.slots.device), stage.pool.layers, plan)

    return await stages.scheduler.call(run, urgent(0))
