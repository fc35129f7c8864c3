"""The same checks that the emulated Ascend card passes, on real cards."""

import pytest

from omni_duplex.platforms import select_platform
from omni_duplex.platforms.conformance import CHECKS
from tests.platforms.real_weights import check_cascade, check_smollm2
from tests.support.marks import CARDS, hardware_marks

pytestmark = hardware_marks(res={"npu": "A3"})
ON_CUDA_TOO = hardware_marks(res={"cuda": CARDS["cuda"]})


@pytest.mark.core_model
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("check", CHECKS)
def test_conformance_on_ascend(check, dtype, graphs):
    CHECKS[check](select_platform("npu", dtype, graphs))


@pytest.mark.advanced_model
@pytest.mark.parametrize("graphs", [pytest.param(on, marks=ON_CUDA_TOO) for on in (False, True)])
class TestRealWeights:
    async def test_smollm2_follows_transformers(self, platform_name, graphs):
        await check_smollm2(select_platform(platform_name, graphs=graphs))

    async def test_the_cascade_hears_and_answers(self, platform_name, graphs):
        await check_cascade(platform_name, graphs=graphs)
