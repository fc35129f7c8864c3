"""Mimi, the codec: one frame of samples to its codes and back, for each stream of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import elu

from omni_duplex.engine.cache.kv_cache import CacheShape
from omni_duplex.engine.weights import Weights
from omni_duplex.models.moshi.config import CODES, MimiConfig, SeanetConfig
from omni_duplex.models.moshi.nn.names import pair_halves
from omni_duplex.models.moshi.nn.streaming_conv import StreamingConv, Tails
from omni_duplex.platforms.operands import AttentionPlan, LayerCache, Rotation

FRAME_POSITIONS = 2  # of the transformers
_PARTS = {"rvq_first": 1, "rvq_rest": CODES - 1}  # of the quantizer, with their codebooks


class Past(NamedTuple):
    """What a batch's streams have kept of their earlier frames."""

    tails: Tails
    caches: Sequence[LayerCache]
    plan: AttentionPlan
    rotation: Rotation


class _Layer:
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        width, sizes = config.seanet.dimension, config.transformer
        *rotated, values = weights.get("self_attn.in_proj_weight", 3 * width, width).chunk(3)
        rows = torch.cat([*(pair_halves(each, sizes.num_heads) for each in rotated), values])
        self.qkv = weights.platform.linear(rows, None)
        self.output = weights.linear(width, {"self_attn.out_proj": width}, False)
        self.up = weights.linear(width, {"linear1": sizes.dim_feedforward}, False)
        self.down = weights.linear(sizes.dim_feedforward, {"linear2": width}, False)
        self.attention_norm, self.mlp_norm = (weights.norm(f"norm{n}", width) for n in (1, 2))
        self.attention_scale, self.mlp_scale = (
            weights.get(f"layer_scale_{n}.scale", width) for n in (1, 2)
        )


class _ResidualBlock:
    def __init__(self, weights: Weights, channels: int, config: SeanetConfig) -> None:
        narrow, block = channels // config.compress, weights / "block"
        self.squeeze = StreamingConv.read(block / 1, channels, narrow, config.residual_kernel_size)
        self._expand = StreamingConv.read(block / 3, narrow, channels, 1)

    def __call__(self, x: Tensor, tails: Tails) -> Tensor:
        return x + self._expand(elu(self.squeeze(elu(x), tails)), tails)


class MimiHalf:
    """What the encoder and the decoder both have: convolutions, and a transformer."""

    def __init__(self, weights: Weights, config: MimiConfig, convs: list[StreamingConv]) -> None:
        self.platform = weights.platform
        self.sizes = sizes = config.transformer
        head_size = config.seanet.dimension // sizes.num_heads
        self.cache_shape = CacheShape(sizes.num_layers, sizes.num_heads, head_size, weights.dtype)
        self.tail_values = sum(conv.tail_values for conv in convs)
        layers = weights / "transformer.layers"
        self._layers = [_Layer(layers / each, config) for each in range(sizes.num_layers)]

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        raise NotImplementedError

    def _transform(self, frames: Tensor, past: Past) -> Tensor:
        """[B, FRAME_POSITIONS, C] to the same."""
        ops, x = self.platform, frames.flatten(0, 1)
        residual = scale = None
        for layer, cache in zip(self._layers, past.caches, strict=True):
            x, residual = ops.add_layer_norm(x, residual, *layer.attention_norm, scale)
            queries = ops.store_qkv(layer.qkv(x), cache, past.plan, None, past.rotation)
            x = layer.output(ops.paged_attention(queries, cache, past.plan).flatten(1))
            x, residual = ops.add_layer_norm(x, residual, *layer.mlp_norm, layer.attention_scale)
            x, scale = layer.down(functional.gelu(layer.up(x))), layer.mlp_scale
        assert residual is not None and scale is not None
        return torch.addcmul(residual, x, scale).view_as(frames)


def _read_codebooks(weights: Weights, config: MimiConfig, part: str) -> list[Tensor]:
    layers, sizes = weights / "quantizer" / part / "vq.layers", config.quantizer
    return [
        (layers / each / "_codebook").codebook("embedding_sum", sizes.bins, sizes.dimension)
        for each in range(_PARTS[part])
    ]


class MimiEncoder(MimiHalf):
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        sizes, stack = config.seanet, weights / "encoder.model"
        channels, width = sizes.n_filters, sizes.dimension
        self._first = StreamingConv.read(stack / 0, 1, channels, sizes.kernel_size)
        self._levels = []
        for level, stride in enumerate(reversed(sizes.ratios)):
            block = _ResidualBlock(stack / (3 * level + 1), channels, sizes)
            shape = channels, 2 * channels, 2 * stride, stride
            self._levels.append((block, StreamingConv.read(stack / (3 * level + 3), *shape)))
            channels *= 2
        self._last = StreamingConv.read(stack / 14, channels, width, sizes.last_kernel_size)
        self._downsample = StreamingConv.read_downsample(weights / "downsample", width)
        convs = [conv for block, down in self._levels for conv in (block.squeeze, down)]
        convs += self._first, self._last, self._downsample
        super().__init__(weights / "encoder_transformer", config, convs)

        # In float32: codes are chosen by gaps in distance that 16 bits cannot hold.
        wide, shape_in = weights.as_type(torch.float32), (config.quantizer.dimension, width, 1)
        self._quantizers = [
            (
                wide.get(f"quantizer.{part}.input_proj.weight", *shape_in)[..., 0],
                [(book, book.square().sum(1)) for book in _read_codebooks(weights, config, part)],
            )
            for part in _PARTS
        ]

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        """[B, FRAME_SAMPLES] -> int64 [B, CODES]."""
        latent, codes = self.latent(x, past).float(), []
        for projection, codebooks in self._quantizers:
            residual = functional.linear(latent, projection)
            for entries, squares in codebooks:
                codes.append(torch.addmm(squares, residual, entries.T, alpha=-2).argmin(1))
                residual = residual - entries.index_select(0, codes[-1])
        return torch.stack(codes, 1)

    def latent(self, samples: Tensor, past: Past) -> Tensor:
        """[B, FRAME_SAMPLES] -> [B, C]."""
        tails = past.tails
        x = self._first(samples.to(self.cache_shape.dtype)[..., None], tails)
        for block, down in self._levels:
            x = down(elu(block(x, tails)), tails)
        return self._downsample(self._transform(self._last(elu(x), tails), past), tails)[:, 0]


class MimiDecoder(MimiHalf):
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        sizes, stack = config.seanet, weights / "decoder.model"
        channels, width = sizes.n_filters * 2 ** len(sizes.ratios), sizes.dimension
        self._upsample = StreamingConv.read_upsample(weights / "upsample", width)
        self._first = StreamingConv.read(stack / 0, width, channels, sizes.kernel_size)
        self._levels = []
        for level, stride in enumerate(sizes.ratios):
            shape = channels, channels // 2, stride
            up = StreamingConv.read_transposed(stack / (3 * level + 2), *shape)
            channels //= 2
            self._levels.append((up, _ResidualBlock(stack / (3 * level + 3), channels, sizes)))
        self._last = StreamingConv.read(stack / 14, channels, 1, sizes.last_kernel_size)
        convs = [conv for up, block in self._levels for conv in (up, block.squeeze)]
        convs += self._upsample, self._first, self._last
        super().__init__(weights / "decoder_transformer", config, convs)

        wide, shape_out = weights.as_type(torch.float32), (width, config.quantizer.dimension, 1)
        tables: list[Tensor] = []  # every codebook, already through its output projection
        for part in _PARTS:
            projection = wide.get(f"quantizer.{part}.output_proj.weight", *shape_out)[..., 0]
            tables += (book @ projection.T for book in _read_codebooks(weights, config, part))
        self._table = torch.cat(tables).to(weights.dtype)
        self._starts = torch.arange(CODES, device=self._table.device) * config.quantizer.bins

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        """[B, CODES] -> float32 [B, FRAME_SAMPLES]."""
        tails = past.tails
        entries = self._table.index_select(0, (x + self._starts).flatten())
        x = self._upsample(torch.unflatten(entries, 0, x.shape).sum(1, keepdim=True), tails)
        x = self._first(self._transform(x, past), tails)
        for up, block in self._levels:
            x = block(up(elu(x), tails), tails)
        return self._last(elu(x), tails)[..., 0].float().clamp(-1, 1)
