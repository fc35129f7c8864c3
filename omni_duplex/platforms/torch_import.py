"""The first import of torch, which also loads vendors' extensions and fails if one of them does."""

from importlib import import_module

from omni_duplex.core.errors import SetupError
from omni_duplex.platforms.npu.installation import explain_broken_torch


def import_torch() -> None:
    """Raises `SetupError`. After that, importing torch again only fails in misleading ways."""
    try:
        import_module("torch")
    except Exception as error:  # a broken native library may raise anything
        remedy = f"torch fails to load ({error}): pip install --force-reinstall torch"
        raise SetupError(f"{explain_broken_torch() or remedy}.") from error
