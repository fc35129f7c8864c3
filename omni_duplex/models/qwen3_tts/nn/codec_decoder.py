"""The codec's decoder: frames of codes to their samples. Every layer is causal."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.layers.decoder import Decoder
from omni_duplex.engine.weights import Source, Weights
from omni_duplex.models.qwen3_tts.config import GROUPS, CodecDecoderConfig
from omni_duplex.models.qwen3_tts.nn.causal_conv import CausalConv, History
from omni_duplex.platforms.operands import AttentionPlan, LayerCache, Snake

_TAPS = 7
_DILATIONS = (1, 3, 9)
_LAYER_SCALES = {
    "self_attn.o_proj.weight": "self_attn_layer_scale.scale",
    "mlp.down_proj.weight": "mlp_layer_scale.scale",
}

_Layer: TypeAlias = Callable[[Tensor, History], Tensor]


class _ScalesFolded(NamedTuple):
    """With each branch's scale in its last matrix, the transformer is a plain Llama."""

    source: Source

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.source.read(name, shape)
        for matrix, scale in _LAYER_SCALES.items():
            if name.endswith(matrix):
                scales = self.source.read(name.removesuffix(matrix) + scale, shape[:1])
                return tensor.float() * scales.float()[:, None]
        return tensor


class _Snake:
    def __init__(self, weights: Weights, channels: int) -> None:
        wide, self._ops = weights.as_type(torch.float32), weights.platform
        alpha, beta = (wide.get(name, channels).exp() for name in ("alpha", "beta"))
        self.parameters = alpha.to(weights.dtype), (beta + 1e-9).reciprocal().to(weights.dtype)

    def __call__(self, x: Tensor, _: History) -> Tensor:
        return self._ops.snake_beta(x, *self.parameters)


class _ConvNeXt:
    def __init__(self, weights: Weights, channels: int, steps: int) -> None:
        self.conv = CausalConv.read(
            weights / "dwconv", (channels, 1, _TAPS), steps, groups=channels
        )
        self._ops = weights.platform
        self._norm = weights.norm("norm", channels, 1e-6)
        self._up = weights.linear(channels, {"pwconv1": 4 * channels})
        self._down = weights.linear(4 * channels, {"pwconv2": channels})
        self._gamma = weights.get("gamma", channels)

    def __call__(self, x: Tensor, history: History) -> Tensor:
        normed = self._ops.add_layer_norm(self.conv(x, history), None, *self._norm)[0]
        return torch.addcmul(x, self._down(functional.gelu(self._up(normed))), self._gamma)


class _ResidualUnit:
    def __init__(self, weights: Weights, channels: int, steps: int, dilation: int) -> None:
        self.conv = CausalConv.read(
            weights / "conv1", (channels, channels, _TAPS), steps, dilation=dilation
        )
        self._first = _Snake(weights / "act1", channels)
        self._second = Snake(*_Snake(weights / "act2", channels).parameters)
        self._mix = CausalConv.read(weights / "conv2", (channels, channels, 1), steps)

    def __call__(self, x: Tensor, history: History) -> Tensor:
        branch = self.conv(self._first(x, history), history, snake=self._second)
        return self._mix(branch, history, residual=x)


class CodecDecoder:
    def __init__(self, weights: Weights, config: CodecDecoderConfig) -> None:
        self.config = config
        latent, width, inner = config.latent_dim, config.decoder.width, weights / "pre_transformer"
        self._table = _read_code_table(weights / "quantizer", config)
        self._group_starts = torch.arange(GROUPS, device=self._table.device) * config.codebook_size
        self._pre_conv = CausalConv.read(weights / "pre_conv", (latent, config.codebook_dim, 3), 1)
        self._narrow = inner.linear(latent, {"input_proj": width})
        self.transformer = Decoder(
            replace(inner, source=_ScalesFolded(inner.source)), config.decoder, allows_fp8=False
        )
        self._widen = inner.linear(width, {"output_proj": latent})
        self._layers = _read_upsampler(weights, config)
        parts = (getattr(layer, "conv", layer) for layer in [self._pre_conv, *self._layers])
        # Those that need a ring.
        self.convolutions = [c for c in parts if isinstance(c, CausalConv) and c.earlier_frames]

    def __call__(
        self, codes: Tensor, history: History, caches: Sequence[LayerCache], plan: AttentionPlan
    ) -> Tensor:
        """[B, GROUPS] -> float32 [B, samples of a frame]."""
        entries = self._table.index_select(0, (codes + self._group_starts).flatten())
        x = self._pre_conv(entries.view(len(codes), GROUPS, -1).sum(1, keepdim=True), history)
        x = self._widen(self.transformer(self._narrow(x[:, 0]), caches, plan))[:, None]
        for layer in self._layers:
            x = layer(x, history)  # [B, steps, C]
        return x[..., 0].float().clamp(-1, 1)


def _read_code_table(weights: Weights, config: CodecDecoderConfig) -> Tensor:
    """[GROUPS * codes, C]: every codebook, already through its output projection."""
    width, tables = config.codebook_dim // 2, []
    for name, count in ("rvq_first", 1), ("rvq_rest", GROUPS - 1):
        side = (weights / name).as_type(torch.float32)
        projection = side.get("output_proj.weight", config.codebook_dim, width, 1)[..., 0]
        for index in range(count):
            book = side / "vq.layers" / index / "_codebook"
            entries = book.codebook("embedding_sum", config.codebook_size, width)
            tables.append(functional.linear(entries, projection))
    return torch.cat(tables).to(weights.dtype)


def _read_upsampler(weights: Weights, config: CodecDecoderConfig) -> list[_Layer]:
    """From one step of the latent for each frame to one for each sample."""
    layers: list[_Layer] = []
    channels, steps = config.latent_dim, 1
    for index, stride in enumerate(config.upsampling_ratios):
        stage, shape = weights / "upsample" / index, (channels, channels, stride)
        layers.append(CausalConv.read_transposed(stage / 0, shape, steps, stride))
        steps *= stride
        layers.append(_ConvNeXt(stage / 1, channels, steps))

    stack = weights / "decoder"
    layers.append(CausalConv.read(stack / 0, (config.decoder_dim, channels, _TAPS), steps))
    channels = config.decoder_dim
    for index, stride in enumerate(config.upsample_rates, 1):
        block, shape = stack / index / "block", (channels, channels // 2, 2 * stride)
        layers.append(_Snake(block / 0, channels))
        layers.append(CausalConv.read_transposed(block / 1, shape, steps, stride))
        channels, steps = channels // 2, steps * stride
        for unit, dilation in enumerate(_DILATIONS, 2):
            layers.append(_ResidualUnit(block / unit, channels, steps, dilation))
    last = len(config.upsample_rates) + 1
    layers.append(_Snake(stack / last, channels))
    layers.append(CausalConv.read(stack / (last + 1), (1, channels, _TAPS), steps))
    return layers
