"""The rows, figures and verdicts of a Seed-TTS result, and the comparison of two."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np

from omni_duplex.audio.pcm import decode_pcm
from omni_duplex.bench.results import MS, BenchError, Result, distribution
from omni_duplex.bench.seed_tts.backends import Take
from omni_duplex.bench.seed_tts.judge import word_errors, words
from omni_duplex.core.pcm import Samples

# -60 dBFS. Whisper makes up words for silence, so quieter audio is not transcribed.
_AUDIBLE_PEAK = 1e-3


@dataclass(frozen=True)
class Group:
    takes: Sequence[Take]
    elapsed_s: float  # handshakes included


def samples_of(take: Take) -> Samples:
    return decode_pcm(bytes(take.pcm[: len(take.pcm) // 2 * 2]), "pcm16")


def target_row(take: Take, group_index: int) -> Result:
    audible = np.abs(samples_of(take)).max(initial=0) >= _AUDIBLE_PEAK
    status = "failed" if take.error else "spoken" if audible else "silent"
    row: Result = {"id": take.row.id, "group": group_index, "text": take.row.text}
    row |= {"status": status, "error": take.error, "audio_duration_s": take.duration_s}
    if status == "spoken":
        text_s = take.text_times_s
        row["audio_ttfp_ms"] = take.audio_times_s[0] * MS
        row["audio_rtf"] = take.audio_times_s[-1] / take.duration_s
        row["itl_ms"] = [(later - earlier) * MS for earlier, later in pairwise(text_s)]
        if text_s:
            row["ttft_ms"] = text_s[0] * MS
        if len(text_s) > 1 and take.output_tokens > 1:
            row["tpot_ms"] = (text_s[-1] - text_s[0]) * MS / (take.output_tokens - 1)
    return row


def timings(groups: Sequence[Group], rows: Sequence[Result]) -> Result:
    """Of the targets that were spoken; `e2el`, of the groups whose targets all were."""
    spoken = [row for row in rows if row["status"] == "spoken"]
    broken = {row["group"] for row in rows if row["status"] != "spoken"}
    rtfs: dict[int, list[float]] = {}
    for row in spoken:
        rtfs.setdefault(row["group"], []).append(row["audio_rtf"])

    def over_targets(key: str) -> dict[str, float] | None:
        return distribution([row[key] for row in spoken if key in row])

    whole_s = [group.elapsed_s for index, group in enumerate(groups) if index not in broken]
    return {
        "ttft_ms": over_targets("ttft_ms"),
        "tpot_ms": over_targets("tpot_ms"),
        "itl_ms": distribution([gap for row in spoken for gap in row["itl_ms"]]),
        "e2el_ms": distribution(whole_s, MS),
        "audio_ttfp_ms": over_targets("audio_ttfp_ms"),
        "audio_rtf": distribution([fmean(values) for values in rtfs.values()]),
        "audio_duration_s": over_targets("audio_duration_s"),
    }


def completion(rows: Sequence[Result]) -> Result:
    counts = Counter(row["status"] for row in rows)
    figures = {status: counts[status] for status in ("spoken", "failed", "silent")}
    return {"targets": len(rows), **figures, "passed": counts["spoken"] == len(rows)}


def mark(row: Result, transcript: str, locale: str) -> None:
    """Add a target's WER to its row: 1 if nothing was heard, whatever the reason."""
    heard = bool(words(transcript, locale))
    row |= {"transcript": transcript, "heard": heard}
    row |= word_errors(row["text"], transcript, locale) if heard else {"wer": 1.0}


def accuracy(rows: Sequence[Result], judge: str, max_wer: float) -> Result:
    heard = [row["wer"] for row in rows if row["heard"]]
    mean = fmean(row["wer"] for row in rows)
    return {
        "judge": judge,
        "mean_wer": mean,
        "mean_wer_of_heard": fmean(heard) if heard else None,
        "heard": len(heard),
        "empty_transcripts": sum(row["status"] == "spoken" and not row["heard"] for row in rows),
        "max_wer": max_wer,
        "passed": mean <= max_wer,
    }


def compare(before: Result, after: Result) -> Result:
    """Pairs the targets that have the same id and text in both results."""
    if not (before["accuracy"] and after["accuracy"]):
        raise BenchError("Both results must have been scored: run them without --no-wer.")
    earlier = {(row["id"], row["text"]): row for row in before["targets"]}
    pairs = [
        (earlier[key], row)
        for row in after["targets"]
        if (key := (row["id"], row["text"])) in earlier
    ]
    if not pairs:
        raise BenchError("The two results have no target in common.")
    return {
        "improved": [(old, new) for old, new in pairs if new["wer"] < old["wer"]],
        "unchanged": [(old, new) for old, new in pairs if new["wer"] == old["wer"]],
        "worsened": [(old, new) for old, new in pairs if new["wer"] > old["wer"]],
        "unpaired": len(before["targets"]) + len(after["targets"]) - 2 * len(pairs),
        "mean_wer_before": fmean(old["wer"] for old, _ in pairs),
        "mean_wer_after": fmean(new["wer"] for _, new in pairs),
    }
