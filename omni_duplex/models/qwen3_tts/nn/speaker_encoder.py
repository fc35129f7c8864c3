"""The speaker encoder, an ECAPA-TDNN without batch norm: a whole clip to its x-vector."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import audio_utils

from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.engine.weights import Weights
from omni_duplex.models.qwen3_tts.config import SpeakerEncoderConfig

_WINDOW, _HOP = 1024, 256  # samples


class _Conv:
    """[1, C, T] -> [1, C', T]: centred, and padded by reflection."""

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, taps: int = 1, dilation: int = 1
    ) -> None:
        self._weight = weights.get("weight", outputs, inputs, taps)
        self._bias = weights.get("bias", outputs)
        self._dilation = dilation
        self._edge = taps // 2 * dilation

    def __call__(self, x: Tensor) -> Tensor:
        if self._edge:
            x = functional.pad(x, (self._edge, self._edge), "reflect")
        return functional.conv1d(x, self._weight, self._bias, dilation=self._dilation)


class _Block:
    """Res2Net between two mixing layers, and then a squeeze-and-excitation gate."""

    def __init__(self, weights: Weights, config: SpeakerEncoderConfig, index: int) -> None:
        channels, parts = config.enc_channels[index], config.enc_res2net_scale
        part, taps = channels // parts, config.enc_kernel_sizes[index]
        self._before = _Conv(weights / "tdnn1.conv", channels, channels)
        self._parts = [
            _Conv(scope / "conv", part, part, taps, config.enc_dilations[index])
            for scope in (weights / "res2net_block.blocks" / each for each in range(parts - 1))
        ]
        self._after = _Conv(weights / "tdnn2.conv", channels, channels)
        self._squeeze = _Conv(weights / "se_block.conv1", channels, config.enc_se_channels)
        self._excite = _Conv(weights / "se_block.conv2", config.enc_se_channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        parts = list(self._before(x).relu().chunk(len(self._parts) + 1, 1))
        for index, conv in enumerate(self._parts, 1):
            parts[index] = conv(parts[index] + parts[index - 1] if index > 1 else parts[1]).relu()
        branch = self._after(torch.cat(parts, 1)).relu()
        gate = self._excite(self._squeeze(branch.mean(2, keepdim=True)).relu()).sigmoid()
        return x + branch * gate


class SpeakerEncoder:
    def __init__(self, weights: Weights, config: SpeakerEncoderConfig, width: int) -> None:
        first, *middle, last = config.enc_channels
        taps, dilations = config.enc_kernel_sizes, config.enc_dilations
        self._first = _Conv(weights / "blocks.0.conv", config.mel_dim, first, taps[0], dilations[0])
        self._blocks = [
            _Block(weights / "blocks" / index, config, index) for index in range(1, len(middle) + 1)
        ]
        self._join = _Conv(weights / "mfa.conv", sum(middle), last, taps[-1], dilations[-1])
        self._attend = _Conv(weights / "asp.tdnn.conv", 3 * last, config.enc_attention_channels)
        self._score = _Conv(weights / "asp.conv", config.enc_attention_channels, last)
        self._output = _Conv(weights / "fc", 2 * last, width)
        bins, top_hz = _WINDOW // 2 + 1, OUTPUT_RATE_HZ / 2
        filters = audio_utils.mel_filter_bank(
            bins, config.mel_dim, 0, top_hz, OUTPUT_RATE_HZ, "slaney", "slaney"
        )
        self._filters = torch.from_numpy(filters.T).float().to(weights.platform.device)
        self._taper = torch.hann_window(_WINDOW).to(weights.platform.device)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [Talker width]."""
        outputs = [self._first(self.log_mel(samples)[None]).relu()]
        for block in self._blocks:
            outputs.append(block(outputs[-1]))
        x = self._join(torch.cat(outputs[1:], 1)).relu()  # [1, C, T]
        overall = _mean_and_deviation(x, 1 / x.shape[2]).expand(-1, -1, x.shape[2])
        scores = self._score(self._attend(torch.cat([x, overall], 1)).relu().tanh())
        return self._output(_mean_and_deviation(x, scores.softmax(2))).flatten()

    def log_mel(self, samples: Tensor) -> Tensor:
        """[samples] -> [bins, frames]."""
        edge = (_WINDOW - _HOP) // 2
        padded = functional.pad(samples[None], (edge, edge), "reflect")[0]
        spectrum = torch.stft(
            padded, _WINDOW, _HOP, window=self._taper, center=False, return_complex=True
        )
        magnitudes = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        return (self._filters @ magnitudes).clamp(min=1e-5).log()


def _mean_and_deviation(x: Tensor, shares: Tensor | float) -> Tensor:
    """[1, C, T] -> [1, 2C, 1], over time and weighted by `shares`."""
    mean = (x * shares).sum(2, keepdim=True)
    variance = ((x - mean).square() * shares).sum(2, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()], 1)
