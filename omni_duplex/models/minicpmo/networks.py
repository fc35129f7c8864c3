"""The checkpoint's weights on the device, part by part."""

from dataclasses import dataclass
from pathlib import Path

import torch

from omni_duplex.engine import weights
from omni_duplex.engine.layers.decoder import Decoder, Vocabulary
from omni_duplex.engine.weights import RandomWeights, Source, Weights
from omni_duplex.models.minicpmo import CODE2WAV_FOLDER
from omni_duplex.models.minicpmo.config import Config
from omni_duplex.models.minicpmo.nn.hift import Widths
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioTower
from omni_duplex.models.minicpmo.stages.code2wav import Code2Wav
from omni_duplex.models.minicpmo.stages.talker import Talker
from omni_duplex.models.minicpmo.stages.vision import VisionStage
from omni_duplex.platforms.base import Platform

# The Talker takes embeddings, never ids of its own, and is given no speaker.
UNUSED_PREFIXES = ("tts.model.embed_tokens.", "tts.projector_spk.")


@dataclass(frozen=True)
class Sources:
    main: Source
    flow: Source
    vocoder: Source
    vocoder_widths: Widths


def _vocoder_name(name: str) -> str:
    """Older files have a prefix, and the older spelling of weight normalisation."""
    name = name.removeprefix("generator.").replace("weight_g", "parametrizations.weight.original0")
    return name.replace("weight_v", "parametrizations.weight.original1")


def open_sources(folder: Path, platform: Platform, *, dummy: bool) -> Sources:
    vocoder_path, random = folder / CODE2WAV_FOLDER / "hift.pt", RandomWeights(platform.device)
    if dummy and not vocoder_path.exists():
        return Sources(random, random, random, Widths())
    vocoder = weights.open_state_dict(vocoder_path, _vocoder_name)
    layers = "conv_pre", "f0_predictor.condnet.0"
    widths = Widths(*(len(vocoder.tensor(f"{layer}.bias")) for layer in layers))
    if dummy:
        return Sources(random, random, random, widths)
    flow = weights.open_state_dict(folder / CODE2WAV_FOLDER / "flow.pt")
    return Sources(weights.open_safetensors(folder), flow, vocoder, widths)


class Networks:
    def __init__(self, sources: Sources, config: Config, platform: Platform) -> None:
        main = Weights(sources.main, platform, platform.dtype)
        self.thinker = Decoder(main / "llm.model", config.thinker)
        self.vocabulary = Vocabulary(
            main / "llm", config.vocabulary, config.thinker.width, tied=False
        )
        self.audio = AudioTower(main, config)
        self.vision = VisionStage(main, config)
        self.talker = Talker(main, config)
        # These were trained in float32, and audio needs the three bits that bfloat16 lacks.
        dtype = torch.float16 if platform.dtype == torch.bfloat16 else platform.dtype
        flow, vocoder = (Weights(each, platform, dtype) for each in (sources.flow, sources.vocoder))
        self.code2wav = Code2Wav(flow, vocoder, config.flow, sources.vocoder_widths)
