"""Whisper's forward pass over transformers' modules, for windows of any length up to 30 s."""

from collections.abc import Generator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_duplex.platforms.base import Platform

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]  # yields wherever other work may take the device


class KVCache:
    """One window's keys and values, by decoder layer: [2, 1, heads, positions, head size]."""

    def __init__(self, audio: list[Tensor]) -> None:
        self.audio = audio
        self.text = [each[..., :0, :] for each in audio]


class Network:
    def __init__(self, model: Any, platform: Platform) -> None:
        self.device, self._dtype = platform.device, platform.dtype
        model = model.eval().to(self.device, self._dtype)
        # The decoder's layers are so small that quantizing would cost more than it saves.
        large: Any = platform.quantize(torch.nn.ModuleList([model.model.encoder, model.proj_out]))
        self._encoder, self._head = large.children()
        self._decoder = model.model.decoder

    def encode(self, mel: Tensor) -> Steps[KVCache]:
        """`mel` is [1, bins, 100 * seconds]."""
        encoder, mel = self._encoder, mel.to(self.device, self._dtype)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel))))[0].T  # [50 * seconds, width]
        states = (states + encoder.embed_positions.weight[: len(states)]).contiguous()
        for layer in encoder.layers:
            yield
            normed = layer.self_attn_layer_norm(states)
            memory = _keys_and_values(layer.self_attn, normed)
            states = states + _attend(layer.self_attn, normed, memory)
            yield
            states = states + _feed_forward(layer, states)
        yield
        states = encoder.layer_norm(states)
        layers = self._decoder.layers
        return KVCache([_keys_and_values(layer.encoder_attn, states) for layer in layers])

    def extend(self, cache: KVCache, ids: list[int]) -> Tensor:
        """Add `ids` to the cache. Returns the float32 logits [vocabulary] that follow them."""
        decoder, cached_len = self._decoder, cache.text[0].shape[-2]
        total_len = cached_len + len(ids)
        states = decoder.embed_tokens(torch.tensor(ids, device=self.device))
        states = states + decoder.embed_positions.weight[cached_len:total_len]
        mask = torch.ones(len(ids), total_len, dtype=torch.bool, device=self.device)
        mask = mask.tril(cached_len)
        for index, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(states)
            past = torch.cat([cache.text[index], _keys_and_values(layer.self_attn, normed)], -2)
            cache.text[index] = past
            states = states + _attend(layer.self_attn, normed, past, mask)
            normed = layer.encoder_attn_layer_norm(states)
            states = states + _attend(layer.encoder_attn, normed, cache.audio[index])
            states = states + _feed_forward(layer, states)
        logits: Tensor = self._head(decoder.layer_norm(states[-1:]))
        return logits[0].float()


def _heads(attention: Any, states: Tensor) -> Tensor:
    """[positions, width] -> [1, heads, positions, width / heads]"""
    return states.view(1, len(states), attention.num_heads, -1).transpose(1, 2)


def _keys_and_values(attention: Any, states: Tensor) -> Tensor:
    """[positions, width] -> [2, 1, heads, positions, width / heads]"""
    return torch.stack([_heads(attention, p(states)) for p in (attention.k_proj, attention.v_proj)])


def _attend(attention: Any, states: Tensor, memory: Tensor, mask: Tensor | None = None) -> Any:
    queries = _heads(attention, attention.q_proj(states))
    mixed = F.scaled_dot_product_attention(queries, memory[0], memory[1], mask)
    return attention.out_proj(mixed.transpose(1, 2).reshape(states.shape))


def _feed_forward(layer: Any, states: Tensor) -> Any:
    return layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(states))))
