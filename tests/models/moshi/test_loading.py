import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_duplex.core.errors import SetupError
from omni_duplex.core.settings import Settings, Voice
from omni_duplex.models import ModelOptions, load_model, registry
from omni_duplex.models.moshi import MIMI_FILE, TOKENIZER_FILE, VOICES_FILE, MoshiFamily
from omni_duplex.models.moshi.config import LmConfig, MimiConfig, read_config
from omni_duplex.models.moshi.loading import _count_sessions
from omni_duplex.models.moshi.networks import Networks
from omni_duplex.models.moshi.options import SessionOptions
from omni_duplex.platforms.cpu import CpuPlatform
from tests.support import moshi as traces
from tests.support.hub import mock_hub
from tests.support.listed_weights import Listed, Meta
from tests.support.moshi import CARDS, CONTINUOUS, FRAME_SAMPLES, LAYOUT, TINY

pytestmark = pytest.mark.omni

core, cpu = pytest.mark.core_model, pytest.mark.cpu


def layout(name):
    return json.loads((LAYOUT / f"{name}.json").read_bytes())


def as_published(folder, name):
    """Its configuration: none for Moshi, and two keys for PersonaPlex."""
    if name == "personaplex":
        shutil.copy(LAYOUT / "personaplex/config.json", folder)
    else:
        (folder / MIMI_FILE).touch()
    return folder


def is_unused(name):
    """The depth steps that predict the user's codes, and Mimi's codebooks past the eighth."""
    numbered = (
        *(f"{part}.{n}." for part in ("depformer_in", "linears", "gating") for n in range(8, 16)),
        *(f"depformer_emb.{n}." for n in range(7, 15)),
        *(f"rvq_rest.vq.layers.{n}." for n in range(7, 31)),
    )
    return name.endswith("._initialized") or any(each in name for each in numbered)


@core
@cpu
@pytest.mark.parametrize("name", ["moshi", "personaplex"])
def test_every_full_size_tensor_is_mapped_or_unused_on_purpose(tmp_path, name):
    folder = as_published(tmp_path, name)
    assert isinstance(registry.find_family(ModelOptions(str(folder))), MoshiFamily)
    config = read_config(folder)
    assert config.mimi == MimiConfig.model_validate(layout("mimi_config"))
    stated = LmConfig.model_validate(layout(f"{name}_config"))
    assert config.lm.model_copy(update={"dep_q": config.lm.stored_steps}) == stated
    files = Listed(layout(f"{name}_tensors")), Listed(layout("mimi_tensors"))
    Networks(*files, config, Meta("bfloat16"))
    for file in files:
        assert file.taken == {name for name in file.shapes if not is_unused(name)}


@core
@cpu
@pytest.mark.parametrize(
    ("uses", "free_gb", "sessions"), [((), 68.5, 59), (("caches",), 68.5, 117)]
)
def test_the_sessions_that_fit_beside_the_full_size_weights(tmp_path, uses, free_gb, sessions):
    platform = Meta("bfloat16")
    platform.fp8_uses, platform.free_memory_bytes = dict.fromkeys(uses), lambda: free_gb * 1e9
    files = Listed(layout("personaplex_tensors")), Listed(layout("mimi_tensors"))
    networks = Networks(*files, read_config(as_published(tmp_path, "personaplex")), platform)
    options = ModelOptions(memory_fraction=0.95)
    assert _count_sessions(networks, platform, options, 2048 + 32) == sessions


@core
@cpu
@pytest.mark.parametrize(
    "file", ["model.safetensors", MIMI_FILE, TOKENIZER_FILE, VOICES_FILE, "mimi_config.json"]
)
@pytest.mark.parametrize("content", [None, "version https://git-lfs.github.com/spec/v1\nsize 1\n"])
def test_a_missing_or_bad_file_is_named(tmp_path, file, content):
    folder = shutil.copytree(TINY / "personaplex", tmp_path / "checkpoint")
    (folder / file).write_text(content) if content else (folder / file).unlink()
    with pytest.raises(SetupError, match=file):
        load_model(ModelOptions(str(folder), "cpu"))


@core
@cpu
@pytest.mark.parametrize("change", [{"delays": [0, 0, 2]}, {"cross_attention": True}, {"n_q": 32}])
def test_a_relative_of_moshi_is_refused_by_its_setting(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "moshi", **change}))
    with pytest.raises(SetupError, match=f"no usable {next(iter(change))}"):
        load_model(ModelOptions(str(tmp_path), "cpu"))


@core
@cpu
def test_a_window_or_sessions_that_cannot_be_had_stop_the_start(monkeypatch):
    with pytest.raises(SetupError, match="knows only 3000"):
        traces.load_tiny("moshi", max_context=4096)
    with pytest.raises(SetupError, match="a voice alone takes 27"):
        traces.load_tiny("personaplex", max_context=20)
    monkeypatch.setattr(CpuPlatform, "free_memory_bytes", lambda _: 15_000_000)
    with pytest.raises(SetupError, match="hold 2, not 3"):
        traces.load_tiny("moshi")


@core
@cpu
async def test_each_voice_of_an_archive_is_its_own(tmp_path):
    """Repacked on a Mac, with a voice before the default whose embeddings are other ones."""
    folder = shutil.copytree(TINY / "personaplex", tmp_path / "checkpoint")
    with tarfile.open(folder / VOICES_FILE) as archive:
        default = archive.extractfile("voices/NATF2.pt").read()
    saved, other = torch.load(io.BytesIO(default)), io.BytesIO()
    torch.save(saved | {"embeddings": -saved["embeddings"][4:]}, other)
    files = {"NATF0.pt": other.getvalue(), "._NATF2.pt": b"x", "NATF2.pt": default, "Z.pt": default}
    with tarfile.open(folder / VOICES_FILE, "w:gz") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(f"voices/{name}")).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with closing(load_model(ModelOptions(str(folder), "cpu", "float32", max_sessions=1))) as model:
        assert model.voices == ("NATF2", "NATF0", "Z")
        settings, frames = traces.settings_of("personaplex_pt"), traces.frames_from(0, 3)
        usual, another, copy = [
            traces.sound_of(await traces.talk(model, replace(settings, voice=Voice(name)), frames))
            for name in model.voices
        ]
    assert (copy == usual).all() and np.abs(another - usual).max() > 0.01


@core
@cpu
def test_the_hubs_repositories_as_they_are(tmp_path):
    moshi = shutil.copytree(TINY / "moshi", tmp_path / "m", ignore=shutil.ignore_patterns("*.json"))
    plex = shutil.copytree(TINY / "personaplex", tmp_path / "p")
    (plex / "dist.tgz").write_text("their web page")
    open_id, gated_id = "kyutai/moshika-pytorch-bf16", "nvidia/personaplex-7b-v1"

    def download(name, token=""):
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": token}
        environment = os.environ | hub | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        environment.pop("HF_HUB_CACHE", None)
        command = [sys.executable, "-m", "omni_duplex", "download", name]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with mock_hub({open_id: {"main": moshi}, gated_id: {"main": plex}}, [gated_id]) as url:
        assert "is gated. Accept its terms" in download(gated_id).stderr
        for name, source in (open_id, moshi), (gated_id, plex):
            assert download(name, "hf_accepted").returncode == 0
            got = (tmp_path / "home/hub").glob(f"*{name.partition('/')[2]}/snapshots/*/*")
            wanted = {each.name for each in source.iterdir()} - {"dist.tgz"}
            assert {each.name for each in got} == wanted


async def check_calls(model, histories):
    """Calls at those depths at once: each gives a sound for every frame."""
    calls = [
        Settings(duplex=CONTINUOUS, model_options=SessionOptions(history_frames=each))
        for each in histories
    ]
    frames = traces.frames_from(0, 5)
    for outputs in await asyncio.gather(*(traces.talk(model, each, frames) for each in calls)):
        samples = traces.sound_of(outputs)
        assert len(samples) == 5 * FRAME_SAMPLES and np.isfinite(samples).all() and samples.any()
    assert model.usage().cache_used_ratio == {"temporal": 0}


@core
@cpu
@pytest.mark.parametrize("name", ["moshi", "personaplex"])
@pytest.mark.parametrize("fp8", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}])
async def test_random_weights_need_only_the_configuration(tmp_path, name, fp8):
    for file in (TINY / name).glob("*.json"):
        shutil.copy(file, tmp_path)
    options = ModelOptions(str(tmp_path), "cpu", "bfloat16", "dummy", max_sessions=3, **fp8)
    with closing(load_model(options)) as model:
        assert model.conversations.stages.pool.layers[0].keys.itemsize == (1 if fp8 else 2)
        await check_calls(model, [0, 2000, 1_000_000])


@pytest.mark.advanced_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [pytest.param(n, marks=CARDS) for n in ("moshi", "personaplex")])
async def test_random_weights_at_full_size(tmp_path, platform_name, name):
    folder = str(as_published(tmp_path, name))
    options = ModelOptions(folder, platform_name, "bfloat16", "dummy", max_sessions=8)
    with closing(load_model(options)) as model:
        await check_calls(model, range(0, 4000, 500))
