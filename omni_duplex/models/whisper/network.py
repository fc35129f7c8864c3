"""Whisper's encoder and decoder, for windows of any length up to 30 s.

One pool of pages holds both kinds of keys and values: the audio's, which the encoder writes once
for cross-attention, and the text's.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.engine.cache.kv_cache import CacheShape
from omni_duplex.engine.layers import spectra
from omni_duplex.engine.layers.encoder import WHISPER, EncoderStack, MelConvolutions
from omni_duplex.engine.weights import Weights
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.config import AUDIO_POSITIONS, Config
from omni_duplex.platforms.operands import AttentionPlan, LayerCache

_HEAD_ROW_MULTIPLE = 64  # a card's fast matrix kernels need aligned rows of logits


class _DecoderLayer:
    def __init__(self, weights: Weights, width: int, mlp_width: int) -> None:
        # For one token, the attention's matrices are too small for quantizing to pay.
        small = replace(weights, may_quantize=False)
        projections = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self.attention_norm = weights.norm("self_attn_layer_norm", width)
        self.qkv = (small / "self_attn").linear(width, projections, WHISPER.biased)
        self.output = small.linear(width, {"self_attn.out_proj": width})
        self.cross_norm = weights.norm("encoder_attn_layer_norm", width)
        self.cross_query = small.linear(width, {"encoder_attn.q_proj": width})
        self.cross_kv = (weights / "encoder_attn").linear(
            width, {"k_proj": width, "v_proj": width}, WHISPER.biased
        )
        self.cross_output = small.linear(width, {"encoder_attn.out_proj": width})
        self.mlp_norm = weights.norm("final_layer_norm", width)
        self.up = weights.linear(width, {"fc1": mlp_width})
        self.down = weights.linear(mlp_width, {"fc2": width})


class Network:
    def __init__(self, weights: Weights, config: Config) -> None:
        encoder, decoder = weights / "model.encoder", weights / "model.decoder"
        width, heads, layers = config.decoder.width, config.decoder.heads, config.decoder.layers
        self.config = config
        self.platform = weights.platform
        self.cache_shape = CacheShape(layers, heads, width // heads, weights.dtype)
        self._convolve = MelConvolutions(encoder, config.mel_bins, width)
        self._audio_positions = encoder.get("embed_positions.weight", AUDIO_POSITIONS, width)
        self._stack = EncoderStack(encoder, config.encoder, WHISPER)
        # The spectrum and convolutions, each block, then each decoder layer's keys and values.
        self.encoder_steps = range(1 + len(self._stack.blocks) + layers)

        def token_rows(scope: Weights) -> Tensor:
            rows = scope.get("weight", config.vocabulary, width)
            return functional.pad(rows, (0, 0, 0, -config.vocabulary % _HEAD_ROW_MULTIPLE))

        self._embeddings = token_rows(decoder / "embed_tokens")
        head = self._embeddings if config.ties_embeddings else token_rows(weights / "proj_out")
        self._head = self.platform.linear(head, None, may_quantize=weights.may_quantize)
        self._text_positions = decoder.get("embed_positions.weight", config.text_positions, width)
        self._layers = [
            _DecoderLayer(decoder / "layers" / index, width, config.decoder.mlp_width)
            for index in range(layers)
        ]
        self._final_norm = decoder.norm("layer_norm", width)
        self._alignment_heads = {  # by layer
            layer: self.platform.upload(np.array([head for _, head in pairs], np.int32))
            for layer, pairs in groupby(config.alignment_heads, lambda pair: pair[0])
        }

    def encode(
        self, x: Tensor, steps: range, caches: Sequence[LayerCache], slots: Tensor
    ) -> Tensor:
        """Run some of `encoder_steps`. The result [B, T, C] is the `x` of the step after them.

        The first takes samples [B, 320 T + 240], and the last fill the caches' `slots` [B T].
        """
        first_write = 1 + len(self._stack.blocks)
        if 0 in steps:
            log_mel = spectra.log_power(x, self.config.mel_bins, RATE_HZ)
            floor = log_mel.amax((1, 2), keepdim=True) - spectra.RANGE_LOG10
            x = self._convolve(spectra.whisper_scale(log_mel, floor).mT)
            x = x + self._audio_positions[: x.shape[1]]
        if blocks := range(max(steps.start, 1) - 1, min(steps.stop, first_write) - 1):
            x = self._stack(x, self._attend_within_window, blocks)
        for index in range(max(steps.start - first_write, 0), steps.stop - first_write):
            both = (
                self._layers[index].cross_kv(x).view(len(slots), 2, self.config.decoder.heads, -1)
            )
            self.platform.write_cache(both[:, 0], both[:, 1], caches[index], slots)
        return x

    def decode(
        self,
        ids: Tensor,
        picks: Tensor,
        caches: Sequence[LayerCache],
        text: AttentionPlan,
        audio: AttentionPlan,
    ) -> tuple[Tensor, Tensor]:
        """Add `ids` [T] to the caches. For the tokens at `picks` [B], it returns the float32
        logits [B, V] of their successors, and their queries [B, A, D] in the alignment heads.
        """
        ops, heads, residual = self.platform, self.config.decoder.heads, None
        x = self._embeddings.index_select(0, ids)
        x = x + self._text_positions.index_select(0, text.positions)
        aligning = []
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x, residual = ops.add_layer_norm(x, residual, *layer.attention_norm)
            queries = ops.store_qkv(layer.qkv(x), cache, text)
            x = layer.output(ops.paged_attention(queries, cache, text).flatten(1))
            x, residual = ops.add_layer_norm(x, residual, *layer.cross_norm)
            queries = layer.cross_query(x).view(len(x), heads, -1)
            if index in self._alignment_heads:
                aligning.append(queries.index_select(1, self._alignment_heads[index]))
            x = layer.cross_output(ops.paged_attention(queries, cache, audio).flatten(1))
            x, residual = ops.add_layer_norm(x, residual, *layer.mlp_norm)
            x = layer.down(functional.gelu(layer.up(x)))
        x = ops.add_layer_norm(x, residual, *self._final_norm)[0].index_select(0, picks)
        logits = self._head(x)[:, : self.config.vocabulary].float()
        return logits, torch.cat(aligning, 1).index_select(0, picks)

    def alignment_scores(
        self, queries: Tensor, caches: Sequence[LayerCache], slots: Tensor
    ) -> Tensor:
        """How much each token, by its `queries` [T, A, D], belongs to each audio frame: [T, F].

        Each head's attention to the frames in `slots` [F] is standardised over the tokens.
        """
        total = queries.new_zeros(len(queries), len(slots), dtype=torch.float32)
        by_layer = torch.split(queries, [len(each) for each in self._alignment_heads.values()], 1)
        for (layer, heads), asked in zip(self._alignment_heads.items(), by_layer, strict=True):
            keys = caches[layer].keys.flatten(0, 1).index_select(0, slots).index_select(1, heads)
            scores = asked.float().transpose(0, 1) @ keys.float().permute(1, 2, 0)  # [A, T, F]
            weights = (scores * keys.shape[2] ** -0.5).softmax(-1)
            weights = weights - weights.mean(1, keepdim=True)
            total += (weights * (weights.square().mean(1, keepdim=True) + 1e-20).rsqrt()).sum(0)
        return total

    def _attend_within_window(self, _: int, qkv: Tensor) -> Tensor:
        heads = torch.unflatten(qkv, 2, (3, self.config.encoder.heads, -1))
        return self.platform.attention(*heads.unbind(2))
