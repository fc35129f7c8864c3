"""The default model: voice detection, Whisper, a chat model and Piper, each streaming."""

import importlib.util

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Model
from omni_duplex.models.options import ModelOptions

__all__ = ["load_cascade"]


def load_cascade(options: ModelOptions) -> Model:
    """Download, load and warm up every part, or raise `SetupError`."""
    if missing := [name for name in ("onnx", "piper") if importlib.util.find_spec(name) is None]:
        raise SetupError(
            f"The cascade needs its extra (missing: {', '.join(missing)}). "
            "Install it with: pip install 'omni-duplex[cascade]'"
        )
    # Imported here so that Piper and its child process can use this package without torch.
    from omni_duplex.models.cascade.model import Cascade

    return Cascade(options)
