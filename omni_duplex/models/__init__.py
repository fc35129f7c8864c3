"""The served models. Each implements core's `Model` on the engine."""

from omni_duplex.core.model import Model
from omni_duplex.models.options import CASCADE, ModelOptions


def load_model(options: ModelOptions) -> Model:
    """Download, load and warm up a model, or raise `SetupError`. Call it outside the event loop."""
    # Imported here because each pulls in torch, and the cascade its optional extra.
    if options.model == CASCADE:
        from omni_duplex.models.cascade import load_cascade

        return load_cascade(options)
    from omni_duplex.models.minicpmo import load_minicpmo

    return load_minicpmo(options)
