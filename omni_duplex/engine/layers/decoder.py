"""The Llama and Qwen3 decoder: embeddings in, hidden states out, keys and values in pages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import CacheShape
from omni_duplex.engine.weights import Weights
from omni_duplex.platforms.operands import AttentionPlan, HeadNorm, LayerCache, Rotation

FAMILIES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    epsilon: float
    rope: Mapping[str, Any]
    normalizes_heads: bool
    biased_qkv: bool
    biased_output: bool
    has_final_norm: bool = True

    @classmethod
    def parse(cls, config: Mapping[str, Any], family: str) -> "DecoderConfig":
        """From a transformers config.json, in its old or new spelling of the rotary settings."""
        if family not in FAMILIES or config.get("mlp_bias") or config.get("use_sliding_window"):
            raise SetupError(
                f"The engine runs plain {', '.join(FAMILIES)} models, not this {family!r} one. "
                "Serve it with vLLM and pass --llm-url."
            )
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        try:
            heads, width = config["num_attention_heads"], config["hidden_size"]
            return cls(
                layers=config["num_hidden_layers"],
                width=width,
                mlp_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or width // heads,
                max_positions=config["max_position_embeddings"],
                epsilon=config.get("rms_norm_eps", 1e-6),
                rope={"rope_theta": config.get("rope_theta", 1e4), **rope},
                normalizes_heads=family == "qwen3",
                biased_qkv=family == "qwen2" or config.get("attention_bias", False),
                biased_output=config.get("attention_bias", False),
            )
        except KeyError as missing:
            raise SetupError(f"config.json lacks the key {missing}.") from missing

    def rotary_frequencies(self) -> Tensor:
        """Radians per position, [D/2]."""
        exponents = torch.arange(0, self.head_size, 2).float() / self.head_size
        frequencies: Tensor = 1.0 / self.rope["rope_theta"] ** exponents
        kind = self.rope.get("rope_type", self.rope.get("type", "default"))
        if kind == "default":
            return frequencies
        if kind != "llama3":
            raise SetupError(f"Rotary scaling {kind!r} is not supported; use --llm-url with vLLM.")
        # Slow channels are stretched, fast ones are kept, and those between are blended.
        turns = frequencies * self.rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / self.rope["factor"], frequencies, kept)


class _Layer:
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        width, size = config.width, config.head_size
        query_width, kv_width = config.heads * size, config.kv_heads * size
        attention, mlp = weights / "self_attn", weights / "mlp"
        projections = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.attention_norm = weights.get("input_layernorm.weight", width)
        self.qkv = attention.linear(width, projections, config.biased_qkv)
        self.head_norm = None
        if config.normalizes_heads:
            gains = attention.get("q_norm.weight", size), attention.get("k_norm.weight", size)
            self.head_norm = HeadNorm(*gains, config.epsilon)
        self.output = attention.linear(query_width, {"o_proj": width}, config.biased_output)
        self.mlp_norm = weights.get("post_attention_layernorm.weight", width)
        halves = {"gate_proj": config.mlp_width, "up_proj": config.mlp_width}
        self.gate_up = mlp.linear(width, halves, False)
        self.down = mlp.linear(config.mlp_width, {"down_proj": width}, False)


class Decoder:
    def __init__(self, weights: Weights, config: DecoderConfig, *, allows_fp8: bool = True) -> None:
        """A decoder so small that launches bound it gains nothing from FP8's extra kernels."""
        self.config = config
        self.platform = platform = weights.platform
        self._dtype = weights.dtype
        # No later layer evens out the last one's errors, so it keeps its bits.
        fp8_layers = config.layers - 1 if allows_fp8 and platform.takes_fp8("weights") else 0
        cache_dtype = platform.cache_dtype(weights.dtype) if allows_fp8 else weights.dtype
        self.cache_shape = CacheShape(config.layers, config.kv_heads, config.head_size, cache_dtype)
        self._frequencies = config.rotary_frequencies().to(self.platform.device)
        self._layers = [
            _Layer(replace(weights / "layers" / each, is_fp8=each < fp8_layers), config)
            for each in range(config.layers)
        ]
        self._final_norm = None
        if config.has_final_norm:
            self._final_norm = weights.get("norm.weight", config.width)

    def __call__(
        self,
        x: Tensor,
        caches: Sequence[LayerCache],
        plan: AttentionPlan,
        attend: Callable[[Tensor, LayerCache, AttentionPlan], Tensor] | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """Embeddings [T, C] to final-norm hidden states [T, C].

        By default attention is paged, and the rotation is that of the plan's positions.
        """
        ops, epsilon = self.platform, self.config.epsilon
        attend = attend or ops.paged_attention
        rotation, residual = rotation or self.rotation(plan.positions), None
        for layer, cache in zip(self._layers, caches, strict=True):
            x, residual = ops.normed_linear(x, residual, layer.attention_norm, epsilon, layer.qkv)
            queries = ops.store_qkv(x, cache, plan, layer.head_norm, rotation)
            x = layer.output(attend(queries, cache, plan).flatten(1))
            x, residual = ops.normed_linear(
                x, residual, layer.mlp_norm, epsilon, layer.gate_up, is_gated=True
            )
            x = layer.down(x)
        if self._final_norm is None:
            return x if residual is None else x + residual
        return ops.add_rms_norm(x, residual, self._final_norm, epsilon)[0]

    def move(
        self, caches: Sequence[LayerCache], sources: Tensor, targets: Tensor, shift: Tensor
    ) -> None:
        """Move cached tokens between slots [T], re-rotating their keys by `shift` [1] positions."""
        ops, rotation = self.platform, self.rotation(shift.expand(len(sources)))
        for cache in caches:
            keys, values = (
                ops.read_cache(half.flatten(0, 1), sources, self._dtype) for half in cache
            )
            ops.write_cache(ops.rotate(keys, rotation), values, cache, targets)

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[..., None].float() * self._frequencies
        return Rotation(angles.cos(), angles.sin())


class Vocabulary:
    """A causal model's token embeddings and output head."""

    def __init__(self, weights: Weights, size: int, width: int, *, tied: bool) -> None:
        self.size = size
        self.table = weights.get("model.embed_tokens.weight", size, width)
        head = self.table if tied else weights.get("lm_head.weight", size, width)
        self.head = weights.platform.linear(head, None, may_quantize=weights.may_quantize)
