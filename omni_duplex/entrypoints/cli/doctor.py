"""`omni-duplex doctor`: what this machine can run, and how to get what it lacks."""

import importlib
import platform
import re
from argparse import ArgumentParser, Namespace, _SubParsersAction
from importlib import metadata

from omni_duplex import __version__, platforms
from omni_duplex.core.errors import SetupError
from omni_duplex.platforms.torch_import import import_torch

# Packages with native code can be installed and still fail to load.
_NATIVE = ("numpy", "onnxruntime", "av", "soxr", "pybase64", "tokenizers")
_EXTRAS = {
    "cascade": "the default model's voice",
    "webrtc": "calls over WebRTC",
    "bench": "plots and word error rates",
    "vllm": "a large cascade LLM on NVIDIA",
    "otel": "exporting spans and metrics",
    "ray": "many cards on Ray Serve",
}


def add_command(commands: "_SubParsersAction[ArgumentParser]") -> None:
    summary = "report the platform, the card, versions and what is missing"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--platform", help="check this one instead of the one that is detected")
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> int:
    """Exits 1 if no model could be served."""
    print(f"omni-duplex {__version__}, Python {platform.python_version()}, {platform.platform()}")
    is_sound = _report_packages()
    print("\nExtras")
    for extra, purpose in _EXTRAS.items():
        missing = [name for name in _requirements(extra) if _version(name) is None]
        fix = f"not installed; for {purpose}: pip install 'omni-duplex[{extra}]'"
        _row(extra, fix if missing else "installed")
    try:
        import_torch()
        print("\nPlatforms")
        for name, reason in platforms.survey().items():
            _row(name, reason or "usable")
        chosen = platforms.select_platform(arguments.platform)
    except SetupError as error:
        print(f"\nCannot serve. {error}")
        return 1
    print(f"\nServing would use {chosen.name}")
    for fact, value in chosen.describe().items():
        _row(fact, value)
    return 0 if is_sound else 1


def _report_packages() -> bool:
    print("\nPackages")
    faults = {name: _fault(name) for name in _requirements(None)}
    for name, fault in faults.items():
        _row(name, fault or f"{_version(name)}")
    return not any(faults.values())


def _fault(package: str) -> str | None:
    if (version := _version(package)) is None:
        return f"missing: pip install {package}"
    try:
        if package in _NATIVE:
            importlib.import_module(package)
    except Exception as error:  # a broken native library may raise anything
        return f"{version} fails to load ({error}): pip install --force-reinstall {package}"
    return None


def _requirements(extra: str | None) -> list[str]:
    """Names of the packages that an extra adds, or for None those that are always needed."""
    names = []
    for requirement in metadata.requires("omni-duplex") or ():
        marker = re.search(r"extra == ['\"](.+?)['\"]", requirement)
        if (marker and marker[1]) == extra:
            names.append(re.split(r"[^\w.-]", requirement)[0])
    return names


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _row(name: str, value: str) -> None:
    print(f"  {name:<20}{value}")
