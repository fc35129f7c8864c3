import pytest
import torch

from omni_duplex.core.errors import SetupError
from omni_duplex.platforms import select_platform, survey
from omni_duplex.platforms.conformance import CHECKS, FP8_CHECKS
from omni_duplex.platforms.cpu import Int8Linear

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("check", CHECKS | FP8_CHECKS)
def test_conformance(check, dtype):
    (CHECKS | FP8_CHECKS)[check](select_platform("cpu", dtype))


def test_an_unknown_platform_is_an_error_that_lists_the_installed_ones():
    with pytest.raises(SetupError, match=r"no platform 'tpu'.*cpu, cuda"):
        select_platform("tpu")


def test_an_absent_platform_is_an_error_rather_than_a_fallback():
    absent = next(name for name, reason in survey().items() if reason)
    with pytest.raises(SetupError, match=f"{absent}' cannot be used"):
        select_platform(absent)


@pytest.mark.skipif(not Int8Linear.suits(torch.ones(1, 64)), reason="int8 needs an x86 processor")
def test_int8_survives_outlier_channels_and_ignores_the_batch():
    torch.manual_seed(0)
    weight, bias, x = torch.randn(96, 256), torch.randn(96), torch.randn(5, 256)
    x[:, 7], weight[:, 7] = 40, 0  # as in language models: huge, and of no use to most outputs
    x[0] *= 1000
    linear = select_platform("cpu").linear(weight, bias, may_quantize=True)
    exact = x @ weight.T + bias
    errors = (linear(x) - exact).norm(dim=1) / exact.norm(dim=1)
    assert 0 < errors.max() < 0.06
    torch.testing.assert_close(linear(x[2:3]), linear(x)[2:3])


def test_an_explicit_dtype_is_never_quantized():
    weight, x = torch.randn(8, 64), torch.randn(2, 64)
    linear = select_platform("cpu", "float32").linear(weight, None, may_quantize=True)
    torch.testing.assert_close(linear(x), x @ weight.T)
