"""The Talker's prompt. Each row is a text token plus codec ids, whose embeddings are summed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple, TypeAlias

from torch import Tensor

from omni_duplex.core.errors import Refused
from omni_duplex.models.qwen3_tts.config import ModelConfig
from omni_duplex.models.qwen3_tts.tokens import Encode
from omni_duplex.models.voice_catalog import language_code

Frame: TypeAlias = Sequence[int]  # one code of each group


class TalkerInput(NamedTuple):
    text_id: int
    codes: Sequence[int] = ()  # none, a control id, or a frame
    x_vector: Tensor | None = None  # [C], in place of codes


@dataclass(frozen=True)
class Conditioning:
    """All that shapes a request's speech, but for its text."""

    header_ids: Sequence[int]
    language: str | None  # a key of `codec_language_id`; None leaves it to the model
    speaker: str | None  # a key of `spk_id`
    x_vector: Tensor | None
    reference_ids: Sequence[int]  # of the reference frames' transcript
    reference_frames: Sequence[Frame]
    is_text_whole: bool  # in the prompt, rather than stepwise: a token beside each frame

    def fed_tokens(self, frame_count: int) -> int:
        """Stepwise, the passage's tokens in the prompt and beside that many frames.

        It is negative while the transcript, which goes first, has tokens left.
        """
        return 1 + len(self.reference_frames) + frame_count - len(self.reference_ids)

    def frames_to_feed(self, token_count: int) -> int:
        """Until a passage of that length and its end token have been fed."""
        return 0 if self.is_text_whole else token_count + 1 - self.fed_tokens(0)


def find_language(config: ModelConfig, asked: str | None) -> str | None:
    """The checkpoint's name for an English name or a BCP-47 tag."""
    if not asked or (code := language_code(asked)) in ("", "auto"):
        return None
    names = config.talker_config.codec_language_id
    for name in names:
        if language_code(name) == code:
            return name
    known = ", ".join(map(str.title, names))
    message = f"This model does not speak {asked[:80]!r}. Use Auto, an ISO code or: {known}."
    raise Refused("invalid_value", message, "language")


def encode_header(config: ModelConfig, encode: Encode, instructions: str) -> list[int]:
    """Any instructions as a user's turn, and then the assistant's role."""
    newline = encode("\n")
    role = [config.im_start_token_id, *encode("assistant"), *newline]
    if not instructions:
        return role
    turn = [*encode(f"user\n{instructions}"), config.im_end_token_id, *newline]
    return [config.im_start_token_id, *turn, *role]


def build_prompt(
    config: ModelConfig, given: Conditioning, text_ids: Sequence[int]
) -> list[TalkerInput]:
    talker, pad = config.talker_config, config.tts_pad_token_id
    inputs = [TalkerInput(each) for each in given.header_ids]
    inputs += [TalkerInput(pad, [each]) for each in _control_ids(config, given)]
    if given.x_vector is not None:
        inputs.append(TalkerInput(pad, x_vector=given.x_vector))
    inputs.append(TalkerInput(config.tts_bos_token_id, [talker.codec_pad_id]))

    text = [*given.reference_ids, *text_ids, config.tts_eos_token_id]
    speech = [[talker.codec_bos_id], *given.reference_frames]
    if given.is_text_whole:
        inputs += [TalkerInput(each, [talker.codec_pad_id]) for each in text]
        text = []
    inputs += map(TalkerInput, chain(text, repeat(pad)), speech)
    return inputs


def next_input(
    config: ModelConfig,
    given: Conditioning,
    text_ids: Sequence[int],
    frame: Frame,
    frame_count: int,
) -> TalkerInput:
    """The last of `frame_count` frames, beside the text token whose turn it is."""
    at = given.fed_tokens(frame_count) - 1
    if given.is_text_whole or at > len(text_ids):
        return TalkerInput(config.tts_pad_token_id, frame)
    if at == len(text_ids):
        return TalkerInput(config.tts_eos_token_id, frame)
    return TalkerInput(text_ids[at] if at >= 0 else given.reference_ids[at], frame)


def _control_ids(config: ModelConfig, given: Conditioning) -> list[int]:
    """The language, and then a built-in speaker."""
    talker, language = config.talker_config, given.language
    if given.speaker and language in (None, "chinese"):
        language = talker.spk_is_dialect.get(given.speaker) or language
    return [
        talker.codec_think_id if language else talker.codec_nothink_id,
        talker.codec_think_bos_id,
        *([talker.codec_language_id[language]] if language else []),
        talker.codec_think_eos_id,
        *([talker.spk_id[given.speaker]] if given.speaker else []),
    ]
