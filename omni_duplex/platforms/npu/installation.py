"""What is wrong with an Ascend installation, found without importing torch, which may be broken."""

import ctypes
from importlib import metadata
from pathlib import Path

_RUNTIME_LIBRARY = "libascendcl.so"
_TESTED_TORCH = "2.13.0"


def find_fault() -> str | None:
    """Why torch-npu cannot load, and the remedy."""
    if (plugin := _version("torch-npu")) is None:
        return (
            "torch-npu is not installed; with an Ascend card, set PIP_EXTRA_INDEX_URL to PyTorch's "
            f"index of CPU builds, then pip install torch=={_TESTED_TORCH}+cpu "
            f"torch-npu=={_TESTED_TORCH}"
        )
    wanted = ".".join(plugin.split("+")[0].split(".")[:3])
    torch = metadata.distribution("torch")
    if torch.version.split(".")[:2] != wanted.split(".")[:2]:
        return (
            f"torch-npu {plugin} needs torch {wanted}, not {torch.version}; "
            f"install the CPU build of torch=={wanted}"
        )
    if Path(str(torch.locate_file("torch/lib/libtorch_cuda.so"))).exists():
        return (
            "torch-npu refuses to load beside a CUDA build of torch; "
            f"install the CPU build of torch=={wanted}"
        )
    try:
        ctypes.CDLL(_RUNTIME_LIBRARY)
    except OSError as error:
        return (
            f"CANN does not load ({error}); install CANN 9.1 or later with the card's driver, "
            "then source /usr/local/Ascend/ascend-toolkit/set_env.sh"
        )
    return None


def explain_broken_torch() -> str | None:
    """Why `import torch` has failed, if torch-npu is to blame."""
    if not (_version("torch-npu") and _version("torch") and (fault := find_fault())):
        return None
    return (
        f"torch-npu breaks `import torch`: {fault}. To use another platform, "
        "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 or pip uninstall torch-npu"
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
