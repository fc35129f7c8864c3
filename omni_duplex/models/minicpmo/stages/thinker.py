"""How the Thinker's next token is proposed. Nothing here changes a session."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_duplex.core import settings
from omni_duplex.engine.sampling import SamplingStep
from omni_duplex.models.minicpmo.tokens import Tokens
from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.operands import Sampling

TEMPERATURE, TOP_K, TOP_P = 0.7, 20, 0.8
REPETITION_PENALTY, REPETITION_WINDOW = 1.05, 512
TURN_LENGTH_PENALTY = 1.1
_FIRST_DRAW_SALT = 0x2545F491


class TwoDraws:
    """The unit ends if a draw from the raw distribution says so; else a second draw decides."""

    def __init__(self, platform: Platform, tokens: Tokens, vocabulary: int) -> None:
        self._platform = platform
        self._chunk_eos = tokens.chunk_eos
        banned = torch.zeros(vocabulary, dtype=torch.bool)
        banned[[id_ for id_ in tokens.never_drawn if id_ < vocabulary]] = True
        self.banned = banned.to(platform.device)

    def __call__(self, logits: Tensor, sampling: Sampling) -> Tensor:
        raw = Sampling(
            temperature=(sampling.temperature > 0).float(),
            top_k=torch.zeros_like(sampling.top_k),
            top_p=torch.ones_like(sampling.top_p),
            keys=sampling.keys ^ _FIRST_DRAW_SALT,
            candidates=0,
        )
        first = self._platform.sample(logits, raw)
        second = self._platform.sample(logits, sampling._replace(banned=self.banned))
        return torch.where(first == self._chunk_eos, first, second)


def next_step(
    tokens: Tokens, chosen: settings.Sampling, history: Sequence[int], listen_scale: float, key: int
) -> SamplingStep:
    # The authors divide a repeated token's logit whatever its sign.
    factors = dict.fromkeys(history, (1 / REPETITION_PENALTY, 1 / REPETITION_PENALTY))
    for token, if_positive, if_negative in (
        (tokens.turn_eos, 1 / TURN_LENGTH_PENALTY, TURN_LENGTH_PENALTY),
        (tokens.listen, listen_scale, listen_scale),
    ):
        repeated = factors.get(token, (1, 1))[0]
        factors[token] = (repeated * if_positive, repeated * if_negative)
    return SamplingStep(
        TEMPERATURE if chosen.temperature is None else chosen.temperature,
        TOP_K if chosen.top_k is None else chosen.top_k,
        TOP_P if chosen.top_p is None else chosen.top_p,
        key,
        factors,
    )
