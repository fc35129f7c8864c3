"""At full size, with random weights: the tuned 16-bit graphed path against eager float32.

The reference uses the portable operations, so it shares no kernel with the tuned path. Each stage
gets the same inputs on both sides, three sessions at once, which the buckets pad to four.
FP8 is held to the 16-bit path in the same way.
"""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_duplex.engine.decoder_stage import Embedded, ExtendRequest
from omni_duplex.models import load_model, registry
from omni_duplex.models.minicpmo.session.speech_stream import SpeechOptions, SpeechStream
from omni_duplex.models.minicpmo.stages import images
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStream
from omni_duplex.models.minicpmo.stages.talker import DRAWS, TalkerInput, TalkerRequest
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms.base import Platform
from tests.support import minicpmo as traces
from tests.support.marks import hardware_marks
from tests.support.priority import urgent

pytestmark = [
    pytest.mark.advanced_model,
    pytest.mark.omni,
    *hardware_marks(res={"cuda": ["H100", "H800", "B200"]}, num_cards=1),
]

# Of |tuned - reference| / |reference|. One rounding is 0.004 in bfloat16 and 0.0005 in float16,
# and a stage is some hundreds of them, which add like a random walk.
BFLOAT16, FLOAT16 = 0.05, 0.01
# FP8 rounds 16 times as coarsely, though only some operands. Unrelated outputs would differ by 1.4.
FP8_FACTOR = 8
ROWS = range(3)


class PortableCuda(Platform):
    name, device = "portable", torch.device("cuda")

    def describe(self):
        return {}

    def free_memory_bytes(self):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def peak_memory_bytes(self):
        return 0


OPTIONS = ModelOptions(
    str(traces.LAYOUT), "cuda", load_format="dummy", max_sessions=3, max_context=1024
)
NOT_IN_FP8 = pytest.mark.parametrize("both", ["16 bits"], indirect=True)


@pytest.fixture(scope="module")
def tuned():
    with closing(load_model(OPTIONS)) as model:
        yield model.conversations.stages


@pytest.fixture(scope="module", params=["16 bits", "FP8"])
def both(request, tuned):
    """The stages under test, and their reference."""
    is_fp8, options = request.param == "FP8", OPTIONS
    with pytest.MonkeyPatch.context() as patch:
        if is_fp8:
            options = replace(options, quantization="fp8", kv_cache_dtype="fp8")
        else:
            patch.setattr(registry, "select_platform", lambda *_: PortableCuda("float32"))
        other = load_model(options)
    with closing(other):
        stages = other.conversations.stages
        yield (stages, tuned) if is_fp8 else (tuned, stages)


@pytest.fixture
def agree(both):
    is_fp8 = bool(both[0].scheduler.platform.fp8_uses)

    def agree(what, tested, reference, tolerance):
        tested, reference = (torch.as_tensor(each).float().cpu() for each in (tested, reference))
        error = ((tested - reference).norm() / reference.norm()).item()
        print(f"{what}{' in FP8' * is_fp8}: relative error {error:.4f}")
        assert 0 < error < tolerance * (FP8_FACTOR if is_fp8 else 1)

    return agree


async def on_both(both, session):
    """`session(stages, row)` gives a tensor; each side's three are joined."""
    sides = [await asyncio.gather(*(session(stages, row) for row in ROWS)) for stages in both]
    return [torch.cat(side) for side in sides]


async def test_audio_encoder(both, agree):
    async def session(stages, row):
        slot = stages.take_slot()
        stream, seconds = AudioStream(stages.audio, slot.audio), traces.speech().reshape(32, -1)
        heard = [
            await stream.encode(stages.scheduler, s, urgent(0))
            for s in seconds[6 * row :][: 4 + row]
        ]
        stages.release_slot(slot)
        return torch.cat(heard)

    agree("audio encoder", *await on_both(both, session), BFLOAT16)


@NOT_IN_FP8
async def test_vision(both, agree):
    async def session(stages, row):
        data = (traces.TRACES / "inputs/frame_wide.png").read_bytes()
        tile = images.cut_tiles(data, 2, stages.config.vision)[row]
        return await stages.scheduler.submit(stages.vision, tile, urgent(0))

    agree("vision", *await on_both(both, session), BFLOAT16)


async def test_thinker(both, agree):
    async def session(stages, row):
        slot, start, hidden = stages.take_slot(), 0, []
        for count in (200 + 250 * row, 13, 1, 1, 1):
            ids = np.random.default_rng([row, start]).integers(150_000, size=count).tolist()
            results = await stages.thinker.extend(
                stages.scheduler, ExtendRequest(slot.thinker, start, ids), urgent(0)
            )
            hidden.append(results[-1].hidden[-1])
            start += count
        stages.release_slot(slot)
        return stages.thinker.vocabulary.head(torch.stack(hidden))

    agree("Thinker logits", *await on_both(both, session), BFLOAT16)


@NOT_IN_FP8
async def test_talker(both, agree):
    """The tuned side draws; the reference is forced to those codes. The last layer's cache holds
    what each step computed."""
    tuned, reference = (stages.speech.talker for stages in both)
    hidden = torch.randn(5, 4096, device="cuda").bfloat16()

    async def session(row):
        inputs = [TalkerInput(100 + row + at, Embedded(hidden, at)) for at in range(2 + row)]
        count = len(inputs) + DRAWS - 1
        pages = [stage.pool.take(count + 1) for stage in (tuned, reference)]
        utterance = TalkerRequest(pages[0], 0, inputs, temperature=0, key=0, blocked_draws=DRAWS)
        codes = await both[0].scheduler.submit(tuned, utterance, urgent(0))
        forced = [
            replace(each, hidden=Embedded(hidden.float(), each.hidden.row)) for each in inputs
        ]
        forced += map(reference.talker.code_input, codes[:-1])
        await traces.talker_pass(both[1], traces.embed_inputs(reference.talker, forced), pages[1])
        return [
            stage.pool.layers[-1].values.flatten(0, 1)[stage.pool.slots(held, 0, count)]
            for stage, held in zip((tuned, reference), pages, strict=True)
        ]

    rows = await asyncio.gather(*map(session, ROWS))
    agree("Talker", *map(torch.cat, zip(*rows, strict=True)), BFLOAT16)


async def test_code2wav(both, agree, monkeypatch):
    outputs = {id(stages): traces.spy(monkeypatch, stages.speech.code2wav) for stages in both}
    mels = {id(stages): [] for stages in both}

    async def session(stages, row):
        voice = await stages.voices.get(None, urgent(0))
        turn, pieces = SpeechStream(stages.speech, SpeechOptions(voice, seed=row)), []
        await turn.begin(urgent(0))
        for index, count in enumerate((25, 25, 25, 5 + 7 * row)):
            codes = np.random.default_rng([row, index]).integers(6561, size=count).tolist()
            pieces.append(await turn.sound(codes, urgent(0)))
            if row == 0 and index < 3:
                mels[id(stages)].append(outputs[id(stages)]["_solve"][0][0, :50])
        pieces.append(await turn.sound_rest(urgent(0)))
        turn.close()
        return torch.from_numpy(np.concatenate(pieces))

    waveforms = await on_both(both, session)
    agree("flow mel", *(torch.cat(each) for each in mels.values()), FLOAT16)
    agree("waveform", *waveforms, FLOAT16)
