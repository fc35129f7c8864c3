import json
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_duplex.core.errors import SetupError
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo.config import read_config
from omni_duplex.models.minicpmo.memory.capacity import plan_capacity
from omni_duplex.models.minicpmo.networks import UNUSED_PREFIXES, Networks, Sources, open_sources
from omni_duplex.models.minicpmo.nn.hift import Widths
from omni_duplex.models.minicpmo.stages.shared import measure_costs
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms.cpu import CpuPlatform
from tests.support.listed_weights import Listed, Meta
from tests.support.minicpmo import LAYOUT, TINY

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]

HIFT = "assets/token2wav/hift.pt"


@pytest.fixture(scope="module")
def full_size():
    files = defaultdict(Listed)
    for tensor in json.loads((LAYOUT / "tensors.json").read_text()):
        file = tensor["file"].rsplit("/")[-1] if tensor["file"].endswith(".pt") else "shards"
        files[file].shapes[tensor["name"]] = tensor["shape"]
    sources = Sources(files["shards"], files["flow.pt"], files["hift.pt"], Widths())
    return files, Networks(sources, read_config(LAYOUT), Meta("bfloat16"))


def test_every_full_size_tensor_is_mapped_or_unused_on_purpose(full_size):
    files, _ = full_size
    left = {name for file in files.values() for name in file.shapes.keys() - file.taken}
    assert left == {name for name in files["shards"].shapes if name.startswith(UNUSED_PREFIXES)}
    assert len(left) == 5


def test_capacity_follows_memory_and_whichever_limit_is_given(full_size):
    costs = measure_costs(full_size[1])
    assert (costs.thinker_token, costs.talker_token) == (147_456, 61_440)

    def plan(sessions, context, **options):
        options = ModelOptions(max_sessions=sessions, max_context=context, **options)
        return plan_capacity(62e9, costs, options)

    by_sessions = plan(96, None)
    assert by_sessions.context >= 2048
    assert by_sessions.turns > 96 / 2
    assert plan(None, by_sessions.context).sessions in (96, 97)
    for planned in (by_sessions, plan(None, 8192)):
        each = planned.context * (costs.thinker_token + costs.embedding) + costs.audio_cache
        speech = planned.flow_slots * costs.flow_slot + planned.talker_tokens * costs.talker_token
        assert 61e9 < planned.sessions * each + speech < 62e9
    assert plan(128, 2048, host_cache=True).turns > 128 / 2
    with pytest.raises(SetupError, match=r"holds \d+ sessions, not 96"):
        plan(96, 8192)


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(TINY, tmp_path / "checkpoint")


def load(folder, **options):
    return load_model(ModelOptions(str(folder), "cpu", max_sessions=1, **options))


@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model-00003-of-00004.safetensors",
        "assets/HT_ref_audio.wav",
        "assets/token2wav/flow.yaml",
        "assets/token2wav/flow.pt",
        HIFT,
        "assets/token2wav/campplus.onnx",
        "assets/token2wav/speech_tokenizer_v2_25hz.onnx",
    ],
)
@pytest.mark.parametrize("fault", ["missing", "a pointer to large-file storage"])
def test_a_bad_file_is_named(checkpoint, file, fault):
    (checkpoint / file).unlink()
    if fault != "missing":
        (checkpoint / file).write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(SetupError, match=file):
        load(checkpoint)


@pytest.mark.parametrize("fault", ["lacks the tensor", "has shape"])
def test_a_bad_tensor_is_named(checkpoint, fault):
    name = "llm.model.layers.1.mlp.up_proj.weight"
    index = json.loads((checkpoint / "model.safetensors.index.json").read_text())
    tensors = load_file(TINY / index["weight_map"][name])
    del tensors[name]
    if fault == "has shape":
        tensors[name] = torch.zeros(3)
    save_file(tensors, checkpoint / index["weight_map"][name])
    with pytest.raises(SetupError, match=fault) as refusal:
        load(checkpoint)
    assert name in str(refusal.value)


class Runs:
    def __reduce__(self):
        return pytest.fail, ("code from the checkpoint ran",)


def test_no_code_runs_from_a_checkpoint(checkpoint):
    torch.save({"weight": Runs()}, checkpoint / HIFT)
    with pytest.raises(SetupError, match="holds more than tensors"):
        load(checkpoint)
    (checkpoint / "assets/token2wav/flow.yaml").write_text("flow: !!python/object/apply:exit [3]")
    with pytest.raises(SetupError, match="not a flow configuration"):
        load(checkpoint)


def test_the_vocoders_older_names_are_accepted(checkpoint):
    state, older = torch.load(TINY / HIFT), {}
    for name, tensor in state.items():
        name = name.replace("parametrizations.weight.original0", "weight_g")
        older["generator." + name.replace("parametrizations.weight.original1", "weight_v")] = tensor
    torch.save(older, checkpoint / HIFT)
    vocoder = open_sources(checkpoint, CpuPlatform(), dummy=False).vocoder
    assert all(vocoder.tensor(name).equal(tensor) for name, tensor in state.items())


def test_only_dummy_weights_make_up_what_a_bare_folder_lacks(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    shutil.copy(TINY / "assets/token2wav/flow.yaml", tmp_path)
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        load(tmp_path)
    model = load(tmp_path, load_format="dummy")
    assert model.capabilities.follows_scripts
    model.close()
