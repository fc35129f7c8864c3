"""A finished transcript in OpenAI's response formats."""

import html
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from omni_duplex.core.model import Caption


class TranscriptWord(BaseModel):
    word: str
    start: float
    end: float


class TranscriptSegment(BaseModel):
    id: int
    seek: int = 0
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float = 0
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(BaseModel):
    """All but `text` come only in `verbose_json`. Times are in seconds."""

    text: str
    task: Literal["transcribe", "translate"] | None = None
    duration: float | None = None
    language: str | None = None
    segments: list[TranscriptSegment] | None = None
    words: list[TranscriptWord] | None = Field(None, description="With the granularity `word`")


def segments(captions: Sequence[Caption]) -> list[TranscriptSegment]:
    return [
        TranscriptSegment(
            id=index,
            start=each.words[0].start_ms / 1000,
            end=each.words[-1].end_ms / 1000,
            text=each.text,
            tokens=list(each.token_ids),
            avg_logprob=each.mean_log_probability,
            compression_ratio=each.compression_ratio,
            no_speech_prob=each.no_speech_probability,
        )
        for index, each in enumerate(captions)
    ]


def words(captions: Sequence[Caption]) -> list[TranscriptWord]:
    return [
        TranscriptWord(word=each.word, start=each.start_ms / 1000, end=each.end_ms / 1000)
        for caption in captions
        for each in caption.words
        if each.word
    ]


def srt(captions: Sequence[Caption]) -> str:
    return "".join(
        f"{number}\n{_timing(each, ',')}\n{_line(each).replace('-->', '->')}\n\n"
        for number, each in enumerate(captions, 1)
    )


def vtt(captions: Sequence[Caption]) -> str:
    cues = (f"{_timing(each, '.')}\n{html.escape(_line(each), False)}\n\n" for each in captions)
    return "WEBVTT\n\n" + "".join(cues)


def language_name(code: str | None) -> str:
    """OpenAI reports a detected language by Whisper's name for it, such as "english"."""
    if not code:
        return ""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code)


def _line(caption: Caption) -> str:
    return " ".join(caption.text.split())  # an empty line would end the cue


def _timing(caption: Caption, decimal_mark: str) -> str:
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}"
        f"{decimal_mark}{ms % 1000:03}"
        for ms in (caption.words[0].start_ms, caption.words[-1].end_ms)
    )
