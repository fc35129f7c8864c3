import pytest
import torch

from omni_duplex.platforms import select_platform
from omni_duplex.platforms.conformance import CHECKS, FP8_CHECKS
from omni_duplex.platforms.operands import Penalty, Sampling
from tests.support.marks import hardware_marks

pytestmark = [
    pytest.mark.core_model,
    *hardware_marks(res={"cuda": ["H100", "H800", "B200"]}, num_cards=1),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("check", CHECKS | FP8_CHECKS)
def test_conformance(check, dtype):
    (CHECKS | FP8_CHECKS)[check](select_platform("cuda", dtype))


@pytest.mark.parametrize("candidates", [0, 128, 9000])
def test_the_sampler_never_waits_for_the_card_and_draws_as_the_cpu_does(candidates):
    torch.manual_seed(0)
    ones, keys = torch.ones(8), torch.arange(8, dtype=torch.int32)
    filters = (keys * 0 + 20, ones * 0.9) if candidates else (keys * 0, ones)
    penalty = Penalty(torch.arange(32).view(8, 4), torch.full((8, 4), 0.5), torch.full((8, 4), 2.0))
    logits, banned = torch.randn(8, 9000), torch.rand(9000) < 0.5
    on_cpu = Sampling(ones, *filters, keys, candidates, penalty, banned)
    on_card = Sampling(
        *(each.cuda() for each in on_cpu[:4]),
        candidates,
        Penalty(*(each.cuda() for each in penalty)),
        banned.cuda(),
    )
    platform, card_logits = select_platform("cuda"), logits.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = platform.sample(card_logits, on_card)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.tolist() == select_platform("cpu").sample(logits, on_cpu).tolist()
