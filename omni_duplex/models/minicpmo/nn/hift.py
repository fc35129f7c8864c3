"""HiFT, the vocoder: mel to a pitched source, and both to a waveform.

Rows of different lengths share a batch: what lies past a row's end is zeroed before every
convolution, which is what that row's own zero padding would be. The short-time transforms are
real matrix products, and nothing is resampled downwards, as some devices cannot.

Only the upsampling stages run in the weights' dtype. The rest is float32, because the phase sums
the pitch's rounding errors, and the last layer's are exponentiated.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import MEL_BINS
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import Convolution, Snake

FRAME_SAMPLES = 480
HARMONICS = 9
_UPSAMPLING = ((8, 16), (5, 11), (3, 7))  # rate, kernel size
_SOURCE_KERNELS, _KERNELS, _DILATIONS = (7, 7, 11), (3, 7, 11), (1, 3, 5)
_FFT, _HOP = 16, 4
_BINS = _FFT // 2 + 1
_SINE_AMPLITUDE, _VOICED_NOISE, _VOICED_ABOVE_HZ = 0.1, 0.003, 10


class Widths(NamedTuple):
    """The checkpoint has no configuration for these; they are read off its tensors."""

    generator: int = 512
    pitch: int = 512


def _masked(x: Tensor, lengths: Tensor) -> Tensor:
    is_real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return torch.where(is_real[..., None], x, 0)


class _Convolution:
    """Over [B, T, C], run as a 2-D convolution: with channels last, nothing is transposed."""

    def __init__(
        self,
        platform: Platform,
        weight: Tensor,
        bias: Tensor,
        stride: int = 1,
        *,
        up: bool = False,
    ) -> None:
        self._weight = weight[:, :, None].contiguous(memory_format=platform.convolution_format)
        self._bias = bias
        self._up = up
        padding = (weight.shape[2] - stride) // 2
        self._geometry: dict[str, Any] = {"stride": (1, stride), "padding": (0, padding)}

    @classmethod
    def normed(cls, weights: Weights, inputs: int, outputs: int, size: int) -> "_Convolution":
        weight = weights.weight_normed(outputs, inputs, size)
        return cls(weights.platform, weight, weights.get("bias", outputs))

    def __call__(self, x: Tensor) -> Tensor:
        convolve = functional.conv_transpose2d if self._up else functional.conv2d
        image = x[:, None].permute(0, 3, 1, 2)
        y: Tensor = convolve(image, self._weight, self._bias, **self._geometry)
        return y.permute(0, 2, 3, 1)[:, 0]


def _dilated(weights: Weights, width: int, size: int, dilation: int) -> Convolution:
    weight = weights.weight_normed(width, width, size)[:, :, None]
    weight = weight.contiguous(memory_format=weights.platform.convolution_format)
    return Convolution(weight, weights.get("bias", width), dilation, dilation * (size - 1) // 2)


class _Residuals:
    def __init__(self, weights: Weights, width: int, size: int) -> None:
        self._ops = weights.platform
        self._layers = [
            (
                weights.get(f"activations1.{index}.alpha", width),
                _dilated(weights / "convs1" / index, width, size, dilation),
                weights.get(f"activations2.{index}.alpha", width),
                _dilated(weights / "convs2" / index, width, size, 1),
            )
            for index, dilation in enumerate(_DILATIONS)
        ]

    def __call__(self, x: Tensor, lengths: Tensor) -> Tensor:
        for alpha1, dilated, alpha2, plain in self._layers:
            branch, snake = self._ops.snake(x, alpha1, lengths), Snake(alpha2, lengths=lengths)
            x = self._ops.convolve(self._ops.convolve(branch, dilated, snake=snake), plain, x)
        return x


class _Level:
    """One upsampling, joined by the source's spectrum brought down to the same rate."""

    def __init__(self, weights: Weights, index: int, inputs: int) -> None:
        (self.rate, size), width = _UPSAMPLING[index], inputs // 2
        up, down = weights / "ups" / index, weights.as_type(torch.float32) / "source_downs" / index
        weight = up.weight_normed(inputs, width, size)
        self.upsample = _Convolution(up.platform, weight, up.get("bias", width), self.rate, up=True)
        stride = math.prod(rate for rate, _ in _UPSAMPLING[index + 1 :])
        weight = down.get("weight", width, 2 * _BINS, 2 * stride if stride > 1 else 1)
        self.source_down = _Convolution(down.platform, weight, down.get("bias", width), stride)
        self.source = _Residuals(
            weights / "source_resblocks" / index, width, _SOURCE_KERNELS[index]
        )
        self.branches = [
            _Residuals(weights / "resblocks" / (index * len(_KERNELS) + branch), width, size)
            for branch, size in enumerate(_KERNELS)
        ]


class HiFT:
    def __init__(self, weights: Weights, widths: Widths) -> None:
        wide, device = weights.as_type(torch.float32), weights.platform.device
        self._dtype = weights.dtype
        self._pitch_layers = [
            _Convolution.normed(
                wide / "f0_predictor.condnet" / (2 * index), inputs, widths.pitch, 3
            )
            for index, inputs in enumerate([MEL_BINS, *[widths.pitch] * 4])
        ]
        self._pitch = wide.linear(widths.pitch, {"f0_predictor.classifier": 1})
        self.harmonic_weights = wide.get("m_source.l_linear.weight", 1, HARMONICS)[0]
        self._source_bias = wide.get("m_source.l_linear.bias", 1)

        self._enter = _Convolution.normed(wide / "conv_pre", MEL_BINS, widths.generator, 7)
        self._levels = [_Level(weights, index, widths.generator >> index) for index in range(3)]
        self._leave = _Convolution.normed(wide / "conv_post", widths.generator >> 3, 2 * _BINS, 7)

        window = torch.hann_window(_FFT)
        angles = torch.arange(_FFT)[:, None] * torch.arange(_BINS) * (2 * math.pi / _FFT)
        basis = torch.cat([angles.cos(), -angles.sin()], 1) * window[:, None]  # [_FFT, 2 * _BINS]
        mirrored = torch.tensor([1.0, *[2.0] * (_BINS - 2), 1.0]).repeat(2)
        self._analysis = basis.to(device)
        self._synthesis = (basis * mirrored / _FFT).T.to(device)
        self._window_power = window.square().to(device)

    def pitch_hz(self, mel: Tensor, lengths: Tensor) -> Tensor:
        """[B, T, bins] -> [B, T], zero past each row's end."""
        for layer in self._pitch_layers:
            mel = functional.elu(layer(_masked(mel, lengths)))
        return _masked(self._pitch(mel).abs(), lengths)[..., 0]

    def source(self, pitch_hz: Tensor, noise: Tensor) -> Tensor:
        """[B, 480 T]. One unit Gaussian `noise` stands for the weighted sum of one per harmonic."""
        harmonics = torch.arange(1, HARMONICS + 1, device=pitch_hz.device)[:, None]
        cycles = (pitch_hz[:, None] * harmonics / OUTPUT_RATE_HZ % 1).cumsum(-1)
        phase = cycles * 2 * math.pi * FRAME_SAMPLES
        sines = functional.interpolate(phase, size=noise.shape[1], mode="linear").sin()
        tone = (sines * self.harmonic_weights[:, None]).sum(1) * _SINE_AMPLITUDE
        noise = noise * self.harmonic_weights.norm()
        voiced = (pitch_hz > _VOICED_ABOVE_HZ).repeat_interleave(FRAME_SAMPLES, dim=1)
        mixed = torch.where(voiced, tone + noise * _VOICED_NOISE, noise * (_SINE_AMPLITUDE / 3))
        return torch.tanh(mixed + self._source_bias)

    def waveform(self, mel: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        spectrum = self._analyse(source, lengths * FRAME_SAMPLES)
        x = self._enter(_masked(mel, lengths)).to(self._dtype)
        for level in self._levels:
            x = level.upsample(_masked(functional.leaky_relu(x, 0.1), lengths))
            lengths = lengths * level.rate
            if level is self._levels[-1]:  # a centred spectrum has one more frame
                x, lengths = torch.cat([x[:, 1:2], x], 1), lengths + 1
            x = x + level.source(level.source_down(spectrum).to(self._dtype), lengths)
            first, second, third = (branch(x, lengths) for branch in level.branches)
            x = (first + second + third) / 3
        x = self._leave(_masked(functional.leaky_relu(x), lengths).float())
        magnitude, phase = x[..., :_BINS].exp().clamp(max=100), x[..., _BINS:].sin()
        spectrum = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], -1)
        return self._synthesise(spectrum, lengths).clamp(-0.99, 0.99)

    def _analyse(self, source: Tensor, samples: Tensor) -> Tensor:
        """[B, N] -> [B, N / 4 + 1, 2 * _BINS], each row mirrored at both of its own ends."""
        at = (torch.arange(source.shape[1] + _FFT, device=source.device) - _FFT // 2).abs()
        last = samples[:, None] - 1
        padded = source.gather(1, (last - (last - at).abs()).clamp(min=0))
        return _masked(padded.unfold(1, _FFT, _HOP) @ self._analysis, samples // _HOP + 1)

    def _synthesise(self, spectrum: Tensor, frames: Tensor) -> Tensor:
        pieces = spectrum @ self._synthesis  # [B, frames, _FFT]
        both = _masked(torch.cat([pieces, self._window_power.expand_as(pieces)], -1), frames)
        hops = both.view(len(both), -1, 2, _FFT // _HOP, _HOP).movedim(2, 0).unbind(3)
        shifted = [
            functional.pad(hop, (0, 0, at, len(hops) - 1 - at)) for at, hop in enumerate(hops)
        ]
        signal, envelope = torch.stack(shifted).sum(0).flatten(2)[..., _FFT // 2 : -_FFT // 2]
        return signal / envelope.clamp(min=1e-6)  # type: ignore[no-any-return]
