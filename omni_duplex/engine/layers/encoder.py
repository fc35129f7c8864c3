"""The pre-norm transformer that Whisper and SigLIP have in common, and Whisper's convolutions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.weights import Norm, Weights
from omni_duplex.platforms.operands import Linear


@dataclass(frozen=True)
class EncoderConfig:
    layers: int
    width: int
    heads: int
    mlp_width: int


class Dialect(NamedTuple):
    """Where the two checkpoints differ: tensor names and small choices."""

    layers: str
    attention_norm: str
    mlp_norm: str
    final_norm: str
    mlp_prefix: str
    biased: tuple[str, ...]
    has_tanh_gelu: bool


WHISPER = Dialect(
    "layers", "self_attn_layer_norm", "final_layer_norm", "layer_norm", "",
    ("q_proj", "v_proj"), has_tanh_gelu=False,
)  # fmt: skip
SIGLIP = Dialect(
    "encoder.layers", "layer_norm1", "layer_norm2", "post_layernorm", "mlp.",
    ("q_proj", "k_proj", "v_proj"), has_tanh_gelu=True,
)  # fmt: skip


class _Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class EncoderStack:
    def __init__(
        self, weights: Weights, config: EncoderConfig, dialect: Dialect, epsilon: float = 1e-5
    ) -> None:
        width, mlp = config.width, dialect.mlp_prefix
        projections = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self.blocks = range(2 * config.layers)  # each layer's attention, then its MLP
        self._ops = weights.platform
        self._has_tanh_gelu = dialect.has_tanh_gelu
        self._final_norm = weights.norm(dialect.final_norm, width, epsilon)
        self._layers = [
            _Layer(
                layer.norm(dialect.attention_norm, width, epsilon),
                (layer / "self_attn").linear(width, projections, dialect.biased),
                layer.linear(width, {"self_attn.out_proj": width}),
                layer.norm(dialect.mlp_norm, width, epsilon),
                layer.linear(width, {f"{mlp}fc1": config.mlp_width}),
                layer.linear(config.mlp_width, {f"{mlp}fc2": width}),
            )
            for layer in (weights / dialect.layers / index for index in range(config.layers))
        ]

    def __call__(
        self, x: Tensor, attend: Callable[[int, Tensor], Tensor], blocks: range | None = None
    ) -> Tensor:
        """[..., C]. `attend` takes a layer's number and its [..., 3C], and gives [..., H, D].

        With `blocks` it runs only those, and a later call goes on from the result.
        """
        blocks, residual = blocks or self.blocks, None
        for index, is_mlp in (divmod(block, 2) for block in blocks):
            layer = self._layers[index]
            if is_mlp:
                x, residual = self._ops.add_layer_norm(x, residual, *layer.mlp_norm)
                if self._has_tanh_gelu:
                    x = layer.down(self._ops.gelu_linear(x, layer.up))
                else:
                    x = layer.down(functional.gelu(layer.up(x)))
            else:
                x, residual = self._ops.add_layer_norm(x, residual, *layer.attention_norm)
                x = layer.output(attend(index, layer.qkv(x)).flatten(-2))
        if residual is not None and blocks.stop < self.blocks.stop:
            return x + residual
        return self._ops.add_layer_norm(x, residual, *self._final_norm)[0]


class MelConvolutions:
    """The two convolutions before Whisper's encoder, which halve the frame rate."""

    def __init__(self, weights: Weights, bins: int, width: int) -> None:
        self._dtype = weights.dtype
        self._conv1 = weights.convolution("conv1", bins, width, 3)
        self._conv2 = weights.convolution("conv2", width, width, 3)

    def __call__(self, mel: Tensor, is_real: Tensor | None = None) -> Tensor:
        """[B, 2T, bins] -> [B, T, C]. Frames that are not `is_real` [B, 2T] act as zero padding."""

        def windows(x: Tensor, stride: int) -> Tensor:
            padded = functional.pad(x if is_real is None else x * is_real[..., None], (0, 0, 1, 1))
            return torch.cat([padded[:, tap : tap + x.shape[1] : stride] for tap in range(3)], -1)

        x = functional.gelu(self._conv1(windows(mel.to(self._dtype), 1)))
        return functional.gelu(self._conv2(windows(x, 2)))
