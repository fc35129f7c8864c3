import asyncio
import json
import shutil
from contextlib import closing

import numpy as np
import pytest

from omni_duplex.core.errors import SetupError
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.qwen3_tts.config import read_config
from omni_duplex.models.qwen3_tts.networks import Networks
from omni_duplex.platforms.cpu import CpuPlatform
from tests.support import qwen3_tts as traces
from tests.support.listed_weights import Listed, Meta
from tests.support.qwen3_tts import CARDS, FRAME_SAMPLES, LAYOUT, TINY

pytestmark = pytest.mark.tts

core, cpu = pytest.mark.core_model, pytest.mark.cpu
FULL_SIZES = {  # with the fields that give each a voice
    "0.6B-Base": {"ref_audio": True, "ref_text": "Hello."},
    "1.7B-VoiceDesign": {"instructions": "Calm."},
}


def listed(name):
    tensors = json.loads((LAYOUT / f"tensors-{name}.json").read_text())
    return Listed({tensor["name"]: tensor["shape"] for tensor in tensors})


def is_unused(name, clones):
    """What only training or Mimi's own 32 codebooks need, and the encoders where none clones."""
    if not clones and name.startswith(("speaker_encoder.", "encoder.")):
        return True
    later_books = (f"acoustic_residual_vector_quantizer.layers.{n}." for n in range(15, 31))
    return (
        name.endswith((".initialized", "_vector_quantizer.output_proj.weight"))
        or name.endswith(("rvq_first.input_proj.weight", "rvq_rest.input_proj.weight"))
        or any(book in name for book in later_books)
    )


@core
@cpu
@pytest.mark.parametrize("folder", FULL_SIZES)
def test_every_full_size_tensor_is_mapped_or_unused_on_purpose(folder):
    size, task = folder.split("-")
    files = listed(size), listed("speech_tokenizer")
    Networks(*files, read_config(LAYOUT / folder), Meta("bfloat16"))
    for file in files:
        assert file.taken == {name for name in file.shapes if not is_unused(name, task == "Base")}


@core
@cpu
@pytest.mark.parametrize(
    "file",
    ["model.safetensors", "merges.txt", "speech_tokenizer/config.json", "generation_config.json"],
)
def test_a_bad_file_is_named(tmp_path, file):
    folder = shutil.copytree(TINY / "base", tmp_path / "checkpoint")
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(SetupError, match=file):
        load_model(ModelOptions(str(folder), "cpu"))


@core
@cpu
def test_float16_and_too_little_memory_stop_the_start(monkeypatch):
    with pytest.raises(SetupError, match="overflows in float16"):
        traces.load_tiny("base", dtype="float16")
    monkeypatch.setattr(CpuPlatform, "free_memory_bytes", lambda _: 1_000_000)
    with pytest.raises(SetupError, match="--memory-fraction"):
        traces.load_tiny("base")


async def check_scripts(tts, lengths, **fields):
    """Streams of these lengths at once: each is as long as its script says, and is a sound."""
    scripts = [{"input": "Hello there. " * (1 + n % 4), "script": {"frames": n}} for n in lengths]
    outcomes = await asyncio.gather(*(traces.speak(tts, each | fields) for each in scripts))
    for frames, (chunks, finish_reason) in zip(lengths, outcomes, strict=True):
        samples = np.concatenate(chunks)
        assert (len(samples), finish_reason) == (frames * FRAME_SAMPLES, "stop")
        assert np.isfinite(samples).all() and samples.any()
    assert set(tts.stages.slots.used_ratios().values()) == {0}


@core
@cpu
async def test_random_weights_need_only_the_configurations_and_follow_a_script(tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors", "vocab.json", "merges.txt", "generation*")
    folder = shutil.copytree(TINY / "custom-voice", tmp_path / "bare", ignore=ignore)
    with closing(load_model(ModelOptions(str(folder), "cpu", load_format="dummy"))) as model:
        await check_scripts(model.text_to_speech, [1, 3, 6])


@core
@cpu
async def test_fp8_is_the_talkers_alone():
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "load_format": "dummy"}
    with closing(traces.load_tiny("custom-voice", **fp8)) as model:
        stages = model.text_to_speech.stages
        assert stages.talker.talker.decoder.cache_shape.dtype.itemsize == 1
        assert {each.dtype.itemsize for each in stages.codec.copy_state(0)} == {4}
        await check_scripts(model.text_to_speech, [2])


@pytest.mark.advanced_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("folder", [pytest.param(each, marks=CARDS) for each in FULL_SIZES])
async def test_random_weights_at_full_size(platform_name, folder):
    options = ModelOptions(str(LAYOUT / folder), platform_name, "bfloat16", "dummy", max_sessions=8)
    with closing(load_model(options)) as model:
        await check_scripts(model.text_to_speech, range(50, 62), **FULL_SIZES[folder])
