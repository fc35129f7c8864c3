"""The commands: their options, the order of work, and the tables."""

import asyncio
import re
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from omni_duplex.audio.resample import resample
from omni_duplex.bench.clips import CLIP_RATE_HZ, wav_file
from omni_duplex.bench.results import Result, new_result, read_result, write_result
from omni_duplex.bench.seed_tts import score
from omni_duplex.bench.seed_tts.backends import HTTP, REALTIME, SpeechBackend, Take
from omni_duplex.bench.seed_tts.dataset import Row, make_groups, read_rows
from omni_duplex.bench.seed_tts.judge import Judge, require_packages
from omni_duplex.bench.target import Target
from omni_duplex.bench.terminal import console, json_object, positive, progress_bars
from omni_duplex.core.pcm import OUTPUT_RATE_HZ

_RECORDED_OPTIONS = (
    "backend",
    "locale",
    "turns_per_session",
    "max_concurrency",
    "num_warmups",
    "disable_shuffle",
    "seed",
    "extra_body",
)
_WORST_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset-path", type=Path, required=True, metavar="ROOT", help="has LOCALE/meta.lst")
    add("--locale", choices=["en", "zh"], default="en")
    add("--backend", choices=[REALTIME, HTTP], default=REALTIME)
    add("--num-prompts", type=positive, metavar="N", help="groups to run (default: all)")
    add("--turns-per-session", type=positive, default=4, metavar="N", help="targets in a group")
    add("--max-concurrency", type=positive, default=1, metavar="N", help="groups at once")
    add("--num-warmups", type=int, default=2, metavar="N", help="unmeasured targets first")
    add("--disable-shuffle", action="store_true")
    add("--seed", type=int, default=0, help="of the shuffle")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="sent with each target")
    add("--save-audio-dir", type=Path, metavar="DIR", help="keep a WAV of each target")

    add = parser.add_argument_group("scoring").add_argument
    add("--whisper-model", default="openai/whisper-large-v3", help="default: %(default)s")
    add("--eval-device", default="cpu", help="a torch device, such as cuda:0")
    add("--max-wer", type=float, default=0.05)
    add("--no-wer", action="store_true", help="measure speed and completion only")


def run(arguments: Namespace) -> int:
    rows, skipped = read_rows(arguments.dataset_path / arguments.locale / "meta.lst")
    if skipped:
        console.print(f"Skipped {len(skipped)} lines of meta.lst: {'; '.join(skipped[:5])}")
    seed = None if arguments.disable_shuffle else arguments.seed
    planned = make_groups(rows, arguments.turns_per_session, arguments.num_prompts, seed)
    if not arguments.no_wer:
        require_packages(arguments.locale)
    if arguments.save_audio_dir:
        arguments.save_audio_dir.mkdir(parents=True, exist_ok=True)

    model, groups = asyncio.run(_speak_all(arguments, planned))
    takes = [take for group in groups for take in group.takes]
    targets = [score.target_row(t, i) for i, group in enumerate(groups) for t in group.takes]
    if arguments.save_audio_dir:
        _save_audio(takes, targets, arguments.save_audio_dir)
    result = new_result(
        "seed-tts",
        model,
        options={name: getattr(arguments, name) for name in _RECORDED_OPTIONS},
        skipped_lines=skipped,
        completion=score.completion(targets),
        accuracy=None,
        timings=score.timings(groups, targets),
        targets=targets,
    )
    write_result(result, arguments.output)  # keeps the timings if the judge fails to load
    if not arguments.no_wer:
        _judge(arguments, takes, targets)
        result["accuracy"] = score.accuracy(targets, arguments.whisper_model, arguments.max_wer)
        write_result(result, arguments.output)
    _report(result)
    console.print(f"Wrote {arguments.output}")
    verdicts = filter(None, (result["completion"], result["accuracy"]))
    return 0 if all(verdict["passed"] for verdict in verdicts) else 1


def compare(arguments: Namespace) -> int:
    before, after = (read_result(path, "seed-tts") for path in (arguments.before, arguments.after))
    changes = score.compare(before, after)
    table = Table("Target", "Change", "Before", "After", "Heard after")
    for change in "worsened", "improved":
        for old, new in changes[change]:
            heard = new["transcript"] or f"({new['status']})"
            table.add_row(new["id"], change, f"{old['wer']:.3f}", f"{new['wer']:.3f}", heard)
    if table.rows:
        console.print(table)
    console.print(
        *(f"{len(changes[k])} {k}" for k in ("improved", "unchanged", "worsened")), sep=", "
    )
    console.print("Mean WER {mean_wer_before:.4f} -> {mean_wer_after:.4f}".format(**changes))
    if changes["unpaired"]:
        console.print(f"Left out {changes['unpaired']} targets that only one result has.")
    if len(judges := {result["accuracy"]["judge"] for result in (before, after)}) > 1:
        console.print(f"The judges differ: {' and '.join(sorted(judges))}.")
    return 0


async def _speak_all(
    arguments: Namespace, planned: Sequence[Sequence[Row]]
) -> tuple[Result, list[score.Group]]:
    target = Target(arguments.url, arguments.api_key)
    model = await target.model()
    slots = asyncio.Semaphore(arguments.max_concurrency)
    async with target.http() as http:
        speaker = SpeechBackend(
            target, http, arguments.backend, model["id"], arguments.locale, arguments.extra_body
        )
        with progress_bars() as progress:
            for _ in progress.track(range(arguments.num_warmups), description="Warming up"):
                await speaker.speak(planned[0][0])
            bar = progress.add_task("Speaking", total=sum(map(len, planned)))

            async def speak_group(rows: Sequence[Row]) -> score.Group:
                async with slots:
                    started_at = time.monotonic()
                    takes = []
                    for row in rows:
                        takes.append(await speaker.speak(row))
                        progress.advance(bar)
                    return score.Group(takes, time.monotonic() - started_at)

            return model, await asyncio.gather(*map(speak_group, planned))


def _save_audio(takes: Sequence[Take], targets: Sequence[Result], folder: Path) -> None:
    for index, (take, row) in enumerate(zip(takes, targets, strict=True)):
        if take.pcm:
            safe_id = re.sub(r"[^\w.-]", "_", take.row.id)[:60]
            row["wav"] = f"{index:04}-{safe_id}.wav"
            (folder / row["wav"]).write_bytes(wav_file(score.samples_of(take), OUTPUT_RATE_HZ))


def _judge(arguments: Namespace, takes: Sequence[Take], targets: Sequence[Result]) -> None:
    judge = Judge(arguments.whisper_model, arguments.eval_device, arguments.locale)
    with progress_bars() as progress:
        for take, row in zip(progress.track(takes, description="Judging"), targets, strict=True):
            samples = resample(score.samples_of(take), OUTPUT_RATE_HZ, CLIP_RATE_HZ)
            transcript = judge.transcribe(samples) if row["status"] == "spoken" else ""
            score.mark(row, transcript, arguments.locale)


def _report(result: Result) -> None:
    table = Table("Metric", title=f"{result['model']['id']}: {result['options']['backend']}")
    columns = "mean", "p50", "p95", "p99"
    for column in columns:
        table.add_column(column, justify="right")
    for name, figures in result["timings"].items():
        digits = 0 if name.endswith("_ms") else 3
        table.add_row(name, *(f"{figures[c]:.{digits}f}" if figures else "-" for c in columns))
    console.print(table)

    faulty = [row for row in result["targets"] if row.get("wer") or row["status"] != "spoken"]
    worst = Table("Target", "WER", "Text", "Heard", title="The worst targets")
    for row in sorted(faulty, key=lambda row: -row.get("wer", 1))[:_WORST_SHOWN]:
        heard = row.get("transcript") or row["error"] or "(nothing)"
        worst.add_row(row["id"], f"{row.get('wer', 1):.3f}", row["text"], heard)
    if faulty:
        console.print(worst)

    done, wer = result["completion"], result["accuracy"]
    counts = "{spoken} of {targets} spoken, {failed} failed, {silent} silent".format(**done)
    console.print(f"Completion: {'PASS' if done['passed'] else 'FAIL'}, {counts}")
    if wer:
        verdict = "PASS" if wer["passed"] else "FAIL"
        console.print(f"WER <= {wer['max_wer']}: {verdict}, mean {wer['mean_wer']:.4f}")
        if wer["heard"]:
            console.print("Over the {heard} that were heard: {mean_wer_of_heard:.4f}".format(**wer))
