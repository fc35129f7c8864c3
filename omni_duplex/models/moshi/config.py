"""The sizes, under the key names of Kyutai's loader.

The published checkpoints state none, so the defaults are theirs. A setting with one allowed value
is listed so that a relative of Moshi with another is refused.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

from omni_duplex.engine.hub import read_config_file
from omni_duplex.engine.layers.decoder import DecoderConfig

RATE_HZ, FRAME_SAMPLES = 24_000, 1920
FRAME_S = FRAME_SAMPLES / RATE_HZ
CODES = 8  # of one speaker in a frame
# A frame's ids are the agent's text, the agent's codes and the user's. Those with a delay enter
# the model one position late.
DELAYS = (0, *(0, *[1] * (CODES - 1)) * 2)
TEXT, AGENT, USER = 0, slice(1, 1 + CODES), slice(1 + CODES, None)
WORD_NEXT_ID = 0  # of text: a word begins in the next frame

_PINNED_CONTEXT = 2048  # NVIDIA's default
_EPSILON = 1e-8


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class LmConfig(_Section):
    model_type: Literal["moshi", "personaplex"] = "moshi"
    dim: PositiveInt = 4096
    num_heads: PositiveInt = 32
    num_layers: PositiveInt = 32
    hidden_scale: float = 4.125
    context: PositiveInt = 3000
    max_period: float = 10_000
    text_card: PositiveInt = 32_000  # this id stands before the first frame, and so does `card`
    card: PositiveInt = 2048
    existing_text_padding_id: int = 3
    dep_q: Literal[8, 16] | None = None
    depformer_dim: PositiveInt = 1024
    depformer_dim_feedforward: PositiveInt = 4224
    depformer_num_heads: PositiveInt = 16
    depformer_num_layers: PositiveInt = 6
    mimi_config_name: str | None = None

    n_q: Literal[16] = 16
    delays: tuple[int, ...] = DELAYS
    gating: Literal["silu"] = "silu"
    norm: Literal["rms_norm_f32"] = "rms_norm_f32"
    positional_embedding: Literal["rope"] = "rope"
    layer_scale: None = None
    cross_attention: Literal[False] = False
    conditioners: None = None
    depformer_pos_emb: Literal["none"] = "none"
    depformer_weights_per_step: Literal[True] = True

    @field_validator("delays")
    @classmethod
    def _are_moshis(cls, delays: tuple[int, ...]) -> tuple[int, ...]:
        if delays != DELAYS:
            raise ValueError(f"only {list(DELAYS)} is supported")
        return delays

    @property
    def takes_prompt(self) -> bool:
        return self.model_type == "personaplex"

    @property
    def default_context(self) -> int:
        return min(self.context, _PINNED_CONTEXT) if self.takes_prompt else self.context

    @property
    def stored_steps(self) -> int:
        """PersonaPlex also predicts the user's codes, which never reach the output."""
        return self.dep_q or (2 * CODES if self.takes_prompt else CODES)

    @property
    def temporal(self) -> DecoderConfig:
        nominal = int(self.hidden_scale * self.dim)
        return self._decoder(self.num_layers, self.dim, nominal, self.num_heads, True)

    @property
    def depth(self) -> DecoderConfig:
        widths = self.depformer_dim, self.depformer_dim_feedforward
        return self._decoder(self.depformer_num_layers, *widths, self.depformer_num_heads, False)

    def _decoder(
        self, layers: int, width: int, nominal_mlp_width: int, heads: int, has_final_norm: bool
    ) -> DecoderConfig:
        return DecoderConfig(
            layers=layers,
            width=width,
            mlp_width=2 * nominal_mlp_width // 3,
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            max_positions=self.context,
            epsilon=_EPSILON,
            rope={"rope_theta": self.max_period},
            normalizes_heads=False,
            biased_qkv=False,
            biased_output=False,
            has_final_norm=has_final_norm,
        )


class SeanetConfig(_Section):
    dimension: PositiveInt = 512
    n_filters: PositiveInt = 64
    compress: PositiveInt = 2
    kernel_size: PositiveInt = 7
    residual_kernel_size: PositiveInt = 3
    last_kernel_size: PositiveInt = 3
    ratios: tuple[Literal[8], Literal[6], Literal[5], Literal[4]] = (8, 6, 5, 4)
    n_residual_layers: Literal[1] = 1


class QuantizerConfig(_Section):
    dimension: PositiveInt = 256
    bins: PositiveInt = 2048


class MimiTransformerConfig(_Section):
    num_heads: PositiveInt = 8
    num_layers: PositiveInt = 8
    dim_feedforward: PositiveInt = 2048
    context: PositiveInt = 250
    max_period: float = 10_000


class MimiConfig(_Section):
    seanet: SeanetConfig = SeanetConfig()
    quantizer: QuantizerConfig = QuantizerConfig()
    transformer: MimiTransformerConfig = MimiTransformerConfig()
    sample_rate: Literal[24_000] = 24_000


class Config(NamedTuple):
    lm: LmConfig
    mimi: MimiConfig


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    lm = read_config_file(LmConfig, path) if path.exists() else LmConfig()
    if lm.mimi_config_name is None:
        return Config(lm, MimiConfig())
    return Config(lm, read_config_file(MimiConfig, folder / lm.mimi_config_name))
