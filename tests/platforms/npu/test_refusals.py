"""The emulated card refuses what the real one does."""

from contextlib import closing

import pytest
import torch

from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.platforms import select_platform

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.usefixtures("card")]

LAST = {"memory_format": torch.channels_last}
REFUSED = {
    "contiguous": (lambda x: x.contiguous(**LAST), "memory format"),
    "to": (lambda x: x.to(**LAST), "memory format"),
    "empty": (lambda x: torch.empty(x.shape, device=x.device, **LAST), "memory format"),
    "zeros_like": (lambda x: torch.zeros_like(x, **LAST), "memory format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_on_the_loading_thread_and_the_devices(name):
    call, reason = REFUSED[name]
    platform = select_platform("npu")
    x = torch.ones(2, 3, 4, 5, device=platform.device)
    with pytest.raises(RuntimeError, match=reason):
        call(x)
    with closing(Scheduler(platform)) as scheduler, pytest.raises(RuntimeError, match=reason):
        scheduler.call_now(lambda: call(x))
