"""A server for full-duplex speech models. `Omni` speaks and transcribes without one."""

from typing import TYPE_CHECKING

from omni_duplex.core.errors import Refused, SetupError

if TYPE_CHECKING:
    from omni_duplex.entrypoints.omni import Omni, Speech, Transcript

__all__ = ["Omni", "Refused", "SetupError", "Speech", "Transcript"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Imports on first use, so that `omni_duplex.client` needs none of the server's packages."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from omni_duplex.entrypoints import omni

    return getattr(omni, name)
