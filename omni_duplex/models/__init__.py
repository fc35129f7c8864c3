"""The model families, and the registry that finds them."""

from omni_duplex.core.model import Model
from omni_duplex.models.options import ModelOptions

__all__ = ["ModelOptions", "load_model"]


def load_model(options: ModelOptions) -> Model:
    """Download, load and warm up a model, or raise `SetupError`. Call it outside the event loop."""
    from omni_duplex.models import registry  # `doctor` must start without the hub's client

    return registry.load(options)
