"""Finds a model's family, before any weights are fetched. Ours are entry points like any other."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Facets, Model, TextToSpeech
from omni_duplex.engine import hub
from omni_duplex.models.family import Facet, Family
from omni_duplex.models.options import FAMILY_FLAGS, ModelOptions
from omni_duplex.models.voice_set import Member, VoiceSet
from omni_duplex.platforms import select_platform
from omni_duplex.platforms.torch_import import import_torch
from omni_duplex.runtime.resources import Resources
from omni_duplex.runtime.transcription import TranscriptionSessions
from omni_duplex.runtime.turn_model import fetch_turn_model

if TYPE_CHECKING:  # a voice alone needs no torch
    from omni_duplex.platforms.base import Platform
    from omni_duplex.platforms.fp8 import Fp8Use

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "omni_duplex.models"


def families() -> dict[str, Family]:
    found = {}
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            if not isinstance(family := point.load()(), Family):
                raise TypeError("it is not a Family")
            found[point.name] = family
        except Exception as error:  # one broken plugin must not hide the others
            logger.warning("The model family %s failed to load: %r", point.value, error)
    if not found:
        raise SetupError("No model family is installed. Install omni-duplex itself again.")
    return found


def find_family(options: ModelOptions) -> Family:
    """By the model's name if a family knows it, and else by its config.json alone."""
    installed, model = families(), options.model
    matches = [name for name, each in installed.items() if each.matches_name(model)]
    if not matches:
        config = hub.read_json(hub.fetch(model, ["config.json"], options.revision) / "config.json")
        matches = [name for name, each in installed.items() if each.matches_config(config)]
        if not matches:
            raise SetupError(
                f"{model} is {_describe(config)}, which no installed family serves. Installed: "
                f"{', '.join(installed)}. To use a text model, serve the cascade with --llm."
            )
    if len(matches) > 1:
        raise SetupError(f"Several families claim {model}: {', '.join(matches)}. Uninstall one.")
    return installed[matches[0]]


def load(options: ModelOptions, only: Facet | None = None) -> Model:
    family = find_family(options)
    unused = FAMILY_FLAGS.difference(family.load_options.model_fields)
    for name in unused - {"tts"}:
        if getattr(options, name) != getattr(ModelOptions, name):
            logger.warning("%s has no use for --%s.", options.model, name.replace("_", "-"))
    resources = Resources(partial(_platform_for, options), options.turn_model)
    try:
        facets = _load_facets(family, options, resources, only)
        if options.tts and "tts" in unused:
            if facets.text_to_speech and not facets.conversations:
                models = options.model, *options.tts_models
                voices = load_voices(options, models, resources, facets.text_to_speech)
                facets = replace(facets, text_to_speech=voices)
            else:
                logger.warning("%s has no use for --tts.", options.model)
        transcribing = None
        if facets.speech_to_text and not only:
            listening = facets.speech_to_text, resources, options.max_pending_input_s
            transcribing = TranscriptionSessions(*listening)
        elif options.turn_model and not facets.conversations:
            logger.warning("%s has no use for --turn-model.", options.model)
    except BaseException:
        resources.close()
        raise
    for use, flag in _fp8_flags(options).items():
        if resources.platform and resources.platform.fp8_uses[use]:
            logger.info("%s is on. It is lossy: the output differs from 16 bits'.", flag)
        else:
            logger.warning("%s has no use for %s.", options.model, flag)
    path = Path(options.model).expanduser()
    model = Model(path.resolve().name if path.exists() else options.model, facets, resources)
    model.has_turn_model, model.transcribing = bool(options.turn_model), transcribing
    return model


def load_part(options: ModelOptions, model: str, facet: Facet, resources: Resources) -> Facets:
    """Another model, on the same engine, of which one facet is wanted."""
    options = part_options(options, model)
    facets = _load_facets(find_family(options), options, resources, facet)
    return Facets(**{facet: getattr(facets, facet)})  # its other facets are not the whole's


def load_voices(
    options: ModelOptions,
    models: Sequence[str],
    resources: Resources,
    first: TextToSpeech | None = None,
) -> TextToSpeech:
    """The speech of `models` as one facet. `first` is that of the first, if it is loaded."""

    def load_one(model: str, resources: Resources) -> TextToSpeech:
        tts = load_part(options, model, "text_to_speech", resources).text_to_speech
        assert tts
        return tts

    def member(model: str) -> Member:
        if models.count(model) > 1:
            raise SetupError(f"The voices of {model} are named twice. Leave out one --tts.")
        part = part_options(options, model)
        if listing := find_family(part).list_voices(part):
            return Member(model, listing, partial(load_one, model))
        return Member.resident(model, load_one(model, resources))

    others = [member(model) for model in models[1:]]
    first = first or load_one(models[0], resources)
    if not others:
        return first
    members = [Member.resident(models[0], first), *others]
    return VoiceSet(members, resources, options.voice_memory_mb)


def part_options(options: ModelOptions, model: str) -> ModelOptions:
    return replace(
        options, model=model, revision=None, stt=None, tts=None, turn_model=None, family_options={}
    )


def download(options: ModelOptions) -> Path:
    family = find_family(options)
    family.load_options.of(options)
    for model in options.tts_models:
        download(part_options(options, model))
    if options.turn_model:
        fetch_turn_model(options.turn_model)
    return family.fetch(options)


def _fp8_flags(options: ModelOptions) -> "dict[Fp8Use, str]":
    flags: dict[Fp8Use, str] = {}
    if options.quantization == "fp8":
        flags["weights"] = "--quantization fp8"
    if options.kv_cache_dtype == "fp8":
        flags["caches"] = "--kv-cache-dtype fp8"
    return flags


def _platform_for(options: ModelOptions) -> "Platform":
    platform = select_platform(options.platform, options.dtype, options.graphs)
    if (flags := _fp8_flags(options)) and not platform.has_fp8:
        raise SetupError(
            f"This {platform.name} device has no FP8, so leave out {' and '.join(flags.values())}. "
            "NVIDIA's cards have it from the L4 and H100 on."
        )
    platform.fp8_uses = dict.fromkeys(flags, False)
    return platform


def _load_facets(
    family: Family, options: ModelOptions, resources: Resources, only: Facet | None
) -> Facets:
    family.load_options.of(options)
    if family.needs_torch:
        import_torch()
    facets = family.load(options, resources, only)
    if only and getattr(facets, only) is None:
        raise SetupError(f"{options.model} has no {only.replace('_', ' ')}.")
    return facets


def _describe(config: Mapping[str, Any]) -> str:
    version = f" of version {config['version']}" if "version" in config else ""
    return f"a {config.get('model_type')!r} model{version}"
