"""Finding platforms. Every backend, ours included, is an entry point of one group."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from omni_duplex.core.errors import SetupError

if TYPE_CHECKING:
    from omni_duplex.platforms.base import Platform

ENTRY_POINT_GROUP = "omni_duplex.platforms"
_FALLBACK = "cpu"


def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _why_unusable(point: EntryPoint) -> str | None:
    try:
        reason: str | None = point.load().why_unavailable()
    except Exception as error:  # one broken plugin must not hide the others
        return f"{point.value} failed to load: {error}"
    return reason


def survey() -> dict[str, str | None]:
    """Each installed platform, with the reason it cannot be used here, or None if it can."""
    return {name: _why_unusable(point) for name, point in sorted(_entry_points().items())}


def select_platform(
    name: str | None = None, dtype: str = "auto", graphs: bool | None = None
) -> "Platform":
    """The named platform, or else the one usable accelerator, or else the CPU."""
    points = _entry_points()
    if name is None:
        usable = [each for each, reason in survey().items() if not reason and each != _FALLBACK]
        if len(usable) > 1:
            raise SetupError(f"Several platforms are usable: {', '.join(usable)}. Set --platform.")
        name = usable[0] if usable else _FALLBACK
    if name not in points:
        installed = ", ".join(sorted(points)) or "none (is omni-duplex itself installed?)"
        raise SetupError(f"There is no platform {name!r}. Installed: {installed}.")
    if reason := _why_unusable(points[name]):
        raise SetupError(f"Platform {name!r} cannot be used: {reason}")
    platform: Platform = points[name].load()(dtype, graphs)
    return platform
