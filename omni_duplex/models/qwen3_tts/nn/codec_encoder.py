"""The codec's encoder, which is Mimi's: a whole clip to frames of codes."""

import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.weights import Weights
from omni_duplex.models.qwen3_tts.config import GROUPS, CodecEncoderConfig
from omni_duplex.platforms.operands import Rotation


class _Conv:
    """[1, C, T] -> [1, C', T / stride rounded up]. Causal, but for the filling of the last step."""

    def __init__(
        self, weights: Weights, shape: tuple[int, int, int], stride: int = 1, *, last: bool = False
    ) -> None:
        self._weight = weights.get("conv.weight", *shape)
        self._bias = None if last else weights.get("conv.bias", shape[0])
        self._padding = "replicate" if last else "constant"
        self._stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        edges = self._weight.shape[2] - self._stride, -x.shape[2] % self._stride
        padded = functional.pad(x, edges, self._padding)
        return functional.conv1d(padded, self._weight, self._bias, self._stride)


class _Layer:
    def __init__(self, weights: Weights, config: CodecEncoderConfig) -> None:
        width, heads_width = config.hidden_size, config.num_attention_heads * config.head_dim
        projections = dict.fromkeys(("q_proj", "k_proj", "v_proj"), heads_width)
        self._ops = weights.platform
        self._heads = config.num_attention_heads
        self._attention_norm = weights.norm("input_layernorm", width, config.norm_eps)
        self._qkv = (weights / "self_attn").linear(width, projections, False)
        self._output = weights.linear(heads_width, {"self_attn.o_proj": width}, False)
        self._attention_scale = weights.get("self_attn_layer_scale.scale", width)
        self._mlp_norm = weights.norm("post_attention_layernorm", width, config.norm_eps)
        self._up = weights.linear(width, {"mlp.fc1": config.intermediate_size}, False)
        self._down = weights.linear(config.intermediate_size, {"mlp.fc2": width}, False)
        self._mlp_scale = weights.get("mlp_layer_scale.scale", width)

    def __call__(self, x: Tensor, rotation: Rotation, hidden: Tensor) -> Tensor:
        """[T, C]. `hidden` [T, T] says which keys a query does not see."""
        ops = self._ops
        qkv = self._qkv(ops.add_layer_norm(x, None, *self._attention_norm)[0])
        queries, keys, values = qkv.view(len(x), 3, self._heads, -1).unbind(1)  # [T, H, D]
        queries, keys = ops.rotate(queries, rotation), ops.rotate(keys, rotation)
        scores = queries.transpose(0, 1) @ keys.permute(1, 2, 0) * keys.shape[2] ** -0.5
        attended = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values.transpose(0, 1)
        x = x + self._output(attended.transpose(0, 1).flatten(1)) * self._attention_scale
        normed = ops.add_layer_norm(x, None, *self._mlp_norm)[0]
        return x + self._down(functional.gelu(self._up(normed))) * self._mlp_scale


class _Quantizer:
    def __init__(self, weights: Weights, config: CodecEncoderConfig, count: int) -> None:
        size, width = config.codebook_size, config.codebook_dim
        self._projection = weights.get("input_proj.weight", width, config.hidden_size, 1)[..., 0]
        self._codebooks = [
            (weights / "layers" / index / "codebook").codebook("embed_sum", size, width)
            for index in range(count)
        ]

    def __call__(self, latent: Tensor) -> list[Tensor]:
        """[T, C] -> for each codebook, the entries [T] nearest to what the earlier ones left."""
        residual, codes = functional.linear(latent, self._projection), []
        for entries in self._codebooks:
            codes.append((entries.square().sum(1) - 2 * residual @ entries.T).argmin(1))
            residual = residual - entries.index_select(0, codes[-1])
        return codes


class CodecEncoder:
    """Give it float32 weights: codes are chosen by gaps in distance that 16 bits cannot hold."""

    def __init__(self, weights: Weights, config: CodecEncoderConfig) -> None:
        self._config = config
        convs, channels, width = weights / "encoder.layers", config.num_filters, config.hidden_size
        self._first = _Conv(convs / 0, (channels, 1, config.kernel_size))
        self._stages = []
        for index, stride in enumerate(reversed(config.upsampling_ratios)):
            block, narrow = convs / (3 * index + 1) / "block", channels // config.compress
            squeeze = _Conv(block / 1, (narrow, channels, config.residual_kernel_size))
            expand = _Conv(block / 3, (channels, narrow, 1))
            down = _Conv(convs / (3 * index + 3), (2 * channels, channels, 2 * stride), stride)
            self._stages.append((squeeze, expand, down))
            channels *= 2
        shape = width, channels, config.last_kernel_size
        self._to_latent = _Conv(convs / (3 * len(self._stages) + 2), shape)
        self._layers = [
            _Layer(weights / "encoder_transformer.layers" / index, config)
            for index in range(config.num_hidden_layers)
        ]
        self._downsample = _Conv(weights / "downsample", (width, width, 4), 2, last=True)
        self._quantizers = [
            _Quantizer(weights / f"quantizer.{kind}_residual_vector_quantizer", config, count)
            for kind, count in (("semantic", 1), ("acoustic", GROUPS - 1))
        ]

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, GROUPS]."""
        latent = self.latent(samples)
        return torch.stack([codes for each in self._quantizers for codes in each(latent)], 1)

    def latent(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, C]."""
        config, elu = self._config, functional.elu
        x = self._first(samples[None, None])
        for squeeze, expand, down in self._stages:
            x = down(elu(x + expand(elu(squeeze(elu(x))))))
        x = self._to_latent(elu(x))[0].T

        positions = torch.arange(len(x), device=x.device)
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        angles = positions[:, None] * (config.rope_theta**-exponents).to(x.device)
        ages = positions[:, None] - positions
        hidden = (ages < 0) | (ages >= config.sliding_window)
        for layer in self._layers:
            x = layer(x, Rotation(angles.cos(), angles.sin()), hidden)
        return self._downsample(x.T[None])[0].T
