"""Kyutai's transformers under the tensor names of a Llama, so that the shared decoder runs them."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_duplex.engine.weights import Source

_LAYER_TENSOR = re.compile(r"(\w+\.layers\.\d+\.)(?:self_attn\.|mlp\.)?(\w+)\.weight")
_NORMS = {"input_layernorm": "norm1", "post_attention_layernorm": "norm2"}
_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def pair_halves(rows: Tensor, heads: int) -> Tensor:
    """Query or key rows [H * D, C], from rotary pairs (2i, 2i + 1) to ours, (i, i + D/2)."""
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class AsLlama:
    """Of a transformer that has weights for each of `steps`, those of one `step`."""

    source: Source
    heads: int
    step: int = 0
    steps: int = 1

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (match := _LAYER_TENSOR.fullmatch(name)):
            return self._gain("out_norm", shape)
        layer, part = match.groups()
        gating = f"{layer}gating.{self.step}." if self.steps > 1 else f"{layer}gating."
        if part in _NORMS:
            return self._gain(layer + _NORMS[part], shape)
        if part in _QKV:
            index = len(_QKV) * self.step + _QKV.index(part)
            rows = self._block(f"{layer}self_attn.in_proj_weight", shape, index, 3 * self.steps)
            return rows if part == "v_proj" else pair_halves(rows, self.heads)
        if part == "o_proj":
            block = self._block(f"{layer}self_attn.out_proj.weight", shape, self.step, self.steps)
            return block.clone()  # a view would keep every step's
        if part in _GATE_UP:
            return self._block(f"{gating}linear_in.weight", shape, _GATE_UP.index(part), 2)
        return self.source.read(f"{gating}linear_out.weight", shape)

    def _gain(self, norm: str, shape: tuple[int, ...]) -> Tensor:
        return self.source.read(f"{norm}.alpha", (1, 1, *shape)).view(shape)

    def _block(self, name: str, shape: tuple[int, ...], index: int, count: int) -> Tensor:
        return self.source.read(name, (count * shape[0], shape[1])).chunk(count)[index]
