"""The pre-norm transformer that Whisper and SigLIP have in common."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.weights import Norm, Weights
from omni_duplex.models.minicpmo.config import EncoderConfig
from omni_duplex.platforms.operands import Linear


class Dialect(NamedTuple):
    """Where the two checkpoints differ: tensor names and small choices."""

    layers: str
    attention_norm: str
    mlp_norm: str
    final_norm: str
    mlp_prefix: str
    biased: tuple[str, ...]
    gelu: str


WHISPER = Dialect(
    "layers", "self_attn_layer_norm", "final_layer_norm", "layer_norm", "",
    ("q_proj", "v_proj"), "none",
)  # fmt: skip
SIGLIP = Dialect(
    "encoder.layers", "layer_norm1", "layer_norm2", "post_layernorm", "mlp.",
    ("q_proj", "k_proj", "v_proj"), "tanh",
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
        self._ops = weights.platform
        self._gelu = dialect.gelu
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

    def __call__(self, x: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        """[..., C]. `attend` takes a layer's number and its [..., 3C], and gives [..., H, D]."""
        residual = None
        for index, layer in enumerate(self._layers):
            x, residual = self._ops.add_layer_norm(x, residual, *layer.attention_norm)
            x = layer.output(attend(index, layer.qkv(x)).flatten(-2))
            x, residual = self._ops.add_layer_norm(x, residual, *layer.mlp_norm)
            x = layer.down(functional.gelu(layer.up(x), approximate=self._gelu))
        return self._ops.add_layer_norm(x, residual, *self._final_norm)[0]
