"""The served models. Each implements core's `Model` on the engine."""

from omni_duplex.core.model import Model, TextToSpeech
from omni_duplex.models.options import CASCADE, ModelOptions
from omni_duplex.platforms.torch_import import import_torch


def load_model(options: ModelOptions) -> Model:
    """Download, load and warm up a model, or raise `SetupError`. Call it outside the event loop."""
    # Imported here because each pulls in torch, and the cascade its optional extra.
    if options.model == CASCADE:
        from omni_duplex.models.cascade import load_cascade

        return load_cascade(options)
    from omni_duplex.models.minicpmo import load_minicpmo

    return load_minicpmo(options)


def load_speaker(options: ModelOptions) -> TextToSpeech:
    """As `load_model`, with only what reading aloud needs: of the cascade, its voice."""
    if options.model == CASCADE:
        from omni_duplex.models.piper import load_piper

        return load_piper(options.tts)
    import_torch()
    return load_model(options)
