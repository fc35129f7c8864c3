"""MiniCPM-o 4.5, native full duplex. docs/minicpmo.md tells how its parts fit together."""

from omni_duplex.core.model import Model
from omni_duplex.models.minicpmo.model import MiniCpm
from omni_duplex.models.options import ModelOptions


def load_minicpmo(options: ModelOptions) -> Model:
    return MiniCpm(options)
