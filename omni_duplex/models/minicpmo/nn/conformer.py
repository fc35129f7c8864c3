"""The flow's encoder: speech codes to one vector per mel frame, a chunk at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.layers.encoder import EncoderConfig
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE, MEL_BINS, FlowConfig
from omni_duplex.platforms.operands import SCRATCH_PAGE

LOOK_AHEAD = 3  # codes
MAX_FRAMES = 1024  # the history and a chunk together


class _Layer:
    """Attention with a learned term for the distance between query and key, then an MLP."""

    def __init__(self, weights: Weights, config: EncoderConfig, sinusoids: Tensor) -> None:
        width, attention = config.width, weights / "self_attn"
        self._ops = weights.platform
        self._heads = (config.heads, width // config.heads)
        self._attention_norm = weights.norm("norm_mha", width, 1e-12)
        names = "linear_q", "linear_k", "linear_v"
        self._qkv = attention.linear(width, dict.fromkeys(names, width))
        self._content_bias = attention.get("pos_bias_u", *self._heads)[:, None]
        self._distance_bias = attention.get("pos_bias_v", *self._heads)[:, None]
        projection = attention.as_type(torch.float32).get("linear_pos.weight", width, width)
        distances = (sinusoids @ projection.T).to(weights.dtype)
        self._distances = distances.view(-1, *self._heads).permute(1, 2, 0).contiguous()
        self._output = attention.linear(width, {"linear_out": width})
        self._mlp_norm = weights.norm("norm_ff", width, 1e-12)
        self._up = weights.linear(width, {"feed_forward.w_1": config.mlp_width})
        self._down = weights.linear(config.mlp_width, {"feed_forward.w_2": width})

    def __call__(self, x: Tensor, cache: Tensor, slots: Tensor, hidden: Tensor) -> Tensor:
        """`x` [B, T, C] takes the last T of `slots` [B, L] in `cache` [slots, 2C]."""
        (rows, frames, width), length = x.shape, slots.shape[1]
        qkv = self._qkv(self._ops.add_layer_norm(x, None, *self._attention_norm)[0])
        cache.index_copy_(0, slots[:, -frames:].flatten(), qkv[..., width:].flatten(0, 1))
        held = cache.index_select(0, slots.flatten()).view(rows, length, 2, *self._heads)
        keys, values = held.permute(2, 0, 3, 1, 4)  # [B, H, L, D]
        queries = torch.unflatten(qkv[..., :width], 2, self._heads).transpose(1, 2)
        scale = self._heads[1] ** -0.5

        # Column m is distance L - 1 - m, so query i finds key j in column T - 1 - i + j.
        distances = self._distances[..., MAX_FRAMES - length : MAX_FRAMES + frames]
        by_distance = (((queries + self._distance_bias) * scale) @ distances).contiguous()
        strides = (*by_distance.stride()[:2], length + frames - 1, 1)
        by_key = by_distance.as_strided((*queries.shape[:3], length), strides, frames - 1)
        scores = ((queries + self._content_bias) * scale) @ keys.mT + by_key
        weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
        attended = self._output((weights @ values).transpose(1, 2).flatten(2))

        normed, x = self._ops.add_layer_norm(attended, x, *self._mlp_norm)
        return x + self._down(functional.silu(self._up(normed)))


class Conformer:
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        sizes, encoder = config.code_encoder, weights / "encoder"
        width = self.width = sizes.width
        self._ops = weights.platform
        self._table = weights.get("input_embedding.weight", config.codes, width)
        self._entries = [
            (scope.linear(width, {"0": width}), scope.norm("1", width))
            for scope in (encoder / "embed.out", encoder / "up_embed.out")
        ]
        self._look_ahead = encoder.convolution("pre_lookahead_layer.conv1", width, width, 4)
        self._look_back = encoder.convolution("pre_lookahead_layer.conv2", width, width, 3)
        self._upsample = encoder.convolution("up_layer.conv", width, width, 5)
        self._final_norm = encoder.norm("after_norm", width)
        self._to_mel = weights.linear(width, {"encoder_proj": MEL_BINS})

        distance = torch.arange(MAX_FRAMES - 1, -MAX_FRAMES - 1, -1)[:, None]
        angles = distance * 10000 ** (-torch.arange(0, width, 2) / width)
        sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(self._ops.device)
        self._code_layers, self._mel_layers = (
            [_Layer(encoder / name / index, sizes, sinusoids) for index in range(count)]
            for name, count in (("encoders", sizes.layers), ("up_encoders", config.mel_layers))
        )
        self.layer_count = sizes.layers + config.mel_layers

    def no_tails(self) -> tuple[Tensor, Tensor]:
        """One row's `look_ahead` and `upsampling`, without the batch dimension."""
        return self._table.new_zeros(2, self.width), self._table.new_zeros(4, self.width)

    def __call__(
        self,
        caches: Sequence[Tensor],
        codes: Tensor,
        counts: Tensor,
        look_ahead: Tensor,
        upsampling: Tensor,
        code_slots: Tensor,
        mel_slots: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Codes [B, T + 3] -> [B, 2T, bins], of which each row's first 2 * `counts` are real.

        A code of -1 is absent. The slots [B, history + T] and [B, 2 history + 2T] list each row's
        history, padded on the left, then its chunk, padded on the right. `look_ahead` [B, 2, C] and
        `upsampling` [B, 4, C] are the causal convolutions' last inputs; the new ones are returned.
        """
        new_tails = torch.empty_like(look_ahead), torch.empty_like(upsampling)
        x = self._enter(0, functional.embedding(codes.clamp(min=0), self._table))
        x = x * (codes >= 0)[..., None]
        frames = x.shape[1] - LOOK_AHEAD
        ahead = torch.cat([x[:, tap : tap + frames] for tap in range(LOOK_AHEAD + 1)], -1)
        ahead = functional.leaky_relu(self._look_ahead(ahead))
        windows = self._ops.causal_windows(ahead, look_ahead, counts, new_tails[0])
        x = x[:, :frames] + self._look_back(windows)
        x = self._attend(self._code_layers, x, caches, code_slots)

        x, counts = x.repeat_interleave(FRAMES_PER_CODE, dim=1), counts * FRAMES_PER_CODE
        windows = self._ops.causal_windows(x, upsampling, counts, new_tails[1])
        x = self._enter(1, self._upsample(windows))
        x = self._attend(self._mel_layers, x, caches[len(self._code_layers) :], mel_slots)
        return self._to_mel(self._ops.add_layer_norm(x, None, *self._final_norm)[0]), *new_tails

    def _enter(self, half: int, x: Tensor) -> Tensor:
        linear, norm = self._entries[half]
        scale: float = self.width**0.5
        return self._ops.add_layer_norm(linear(x), None, *norm)[0] * scale

    def _attend(
        self, layers: Sequence[_Layer], x: Tensor, caches: Sequence[Tensor], slots: Tensor
    ) -> Tensor:
        slots, hidden = slots.long(), (slots == SCRATCH_PAGE)[:, None, None]
        for layer, cache in zip(layers, caches, strict=False):
            x = layer(x, cache, slots, hidden)
        return x
