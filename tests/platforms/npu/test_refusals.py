"""The emulated card refuses what the real one does."""

from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.platforms import select_platform

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.usefixtures("card")]

LAST = {"memory_format": torch.channels_last}
REFUSED = {
    "contiguous": (lambda x: x.contiguous(**LAST), "memory format"),
    "to": (lambda x: x.to(**LAST), "memory format"),
    "upload": (lambda x: x.cpu().to(x.device, **LAST), "memory format"),
    "empty": (lambda x: torch.empty(x.shape, device=x.device, **LAST), "memory format"),
    "zeros_like": (lambda x: torch.zeros_like(x, **LAST), "memory format"),
    "double": (lambda x: x.double(), "float64"),
    "NumPy's default dtype": (lambda x: torch.tensor(np.ones(2), device=x.device), "float64"),
    "quantized": (lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), "qint8"),
    "no kernel": (lambda x: torch.special.bessel_j0(x), "without a kernel"),
    "no kernel for a part": (lambda x: torch.linalg.eigvals(x[0, 0, :, :4]), "without a kernel"),
    "host operand": (lambda x: x + torch.ones(5), "both the host and the card"),
    "host table": (lambda x: torch.ones(5)[x.long()], "both the host and the card"),
    "host generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "numpy": (lambda x: x[0].numpy(), "not on the host"),
    "pinning": (lambda x: x.pin_memory(), "not on the host"),
    "downsampling": (lambda x: interpolate(x[0], size=2, mode="linear"), "downsampling"),
    "scale factor": (lambda x: interpolate(x[0], scale_factor=2, mode="linear"), "scale factor"),
}
REFUSED_IN_A_GRAPH = {
    "shift": (lambda x: x.long() >> 1, "shift by a number"),
    "upload": (lambda x: torch.tensor([1], device=x.device), "copy from the host"),
    "list of indices": (lambda x: x[[1, 0]], "copy from the host"),
    "host scalar": (lambda x: torch.maximum(x, torch.ones(())), "copy from the host"),
    "mask": (lambda x: x[x > 0], "waiting"),
    "download": (lambda x: x.cpu(), "waiting"),
}


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_on_the_loading_thread_and_the_devices(name):
    call, reason = REFUSED[name]
    platform = select_platform("npu")
    x = torch.ones(2, 3, 4, 5, device=platform.device)
    with pytest.raises(RuntimeError, match=reason):
        call(x)
    with closing(Scheduler(platform)) as scheduler, pytest.raises(RuntimeError, match=reason):
        scheduler.call_now(lambda: call(x))
    call(x.cpu())  # the host may


@pytest.mark.parametrize("name", REFUSED_IN_A_GRAPH)
def test_it_is_refused_only_in_a_graph(name):
    call, reason = REFUSED_IN_A_GRAPH[name]
    platform = select_platform("npu", graphs=True)
    x = torch.ones(2, 3, device=platform.device)
    call(x)
    with pytest.raises(RuntimeError, match=reason):
        platform.capture(lambda: [call(x)])
