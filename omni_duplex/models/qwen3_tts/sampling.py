"""How a request's codes are drawn: its own settings over the checkpoint's."""

from typing import NamedTuple

from omni_duplex.engine.sampling import SamplingStep, noise_key
from omni_duplex.models.qwen3_tts.config import GenerationConfig
from omni_duplex.models.qwen3_tts.options import SpeechOptions

_MIN_FRAMES = 2


class FrameSampling(NamedTuple):
    first: SamplingStep  # code 0
    rest: SamplingStep
    repetition_penalty: float  # on each code 0 that has been drawn
    min_frames: int  # until then the end code is masked
    key: int  # with a draw's number, all that its noise depends on


def choose_sampling(
    defaults: GenerationConfig,
    options: SpeechOptions,
    talker_temperature: float | None,
    seed: int,
    passage_index: int,
) -> FrameSampling:
    given = {"temperature": talker_temperature} if talker_temperature is not None else {}
    for source in options, options.extra_params:
        given |= source.model_dump(include=set(GenerationConfig.model_fields), exclude_none=True)
    greedy = {
        "temperature": defaults.temperature * defaults.do_sample,
        "subtalker_temperature": defaults.subtalker_temperature * defaults.subtalker_dosample,
    }
    chosen = defaults.model_copy(update=greedy | given)
    return FrameSampling(
        SamplingStep(chosen.temperature, max(chosen.top_k, 0), chosen.top_p),
        SamplingStep(
            chosen.subtalker_temperature, max(chosen.subtalker_top_k, 0), chosen.subtalker_top_p
        ),
        chosen.repetition_penalty,
        options.script.frames if options.script else _MIN_FRAMES,
        noise_key(seed, passage_index),
    )
