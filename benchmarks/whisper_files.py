"""Files transcribed through the server, against transformers' batched pipeline, on random weights.

    python benchmarks/whisper_files.py -o results/files.json

It starts the server itself, with any flags that are not listed here, uploads the files, and
stops it before it times the pipeline. docs/whisper.md says what is timed. Exits 1 under the goal.
"""

import argparse
import asyncio
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import numpy as np
from launch import FIXTURES, SPEECH, Launched, describe_usage, launch

from omni_duplex.bench.clips import CLIP_RATE_HZ, read_clip, wav_file
from omni_duplex.bench.results import MS, Result, new_result, recorded, write_result
from omni_duplex.bench.target import Target

MIN_SPEED_UP = 3
TRACE_STEP_S = 0.1


async def upload(url: str, wavs: list[bytes], concurrency: int) -> Result:
    room = asyncio.Semaphore(concurrency)

    async def post(wav: bytes) -> httpx.Response:
        async with room:
            return await http.post("/v1/audio/transcriptions", files={"file": wav})

    async with Target(url).http(timeout_s=600) as http:
        began_s = time.monotonic()
        replies = await asyncio.gather(*map(post, wavs))
        took_s = time.monotonic() - began_s
    text = " ".join(reply.raise_for_status().json()["text"] for reply in replies)
    return {"seconds": took_s, "tokens": len(re.findall(r"\w+|\?", text))}


def trace(server: Launched, wavs: list[bytes], concurrency: int) -> list[tuple[int, int, int]]:
    """Milliseconds, and the rows that each stage has run by then. Asking slows the server."""
    stages, points = ("whisper_encoder", "whisper_decoder"), []
    before, began_s = server.rows(*stages), time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        uploading = thread.submit(asyncio.run, upload(server.url, wavs, concurrency))
        while not uploading.done():
            wait([uploading], TRACE_STEP_S)
            rows = np.subtract(server.rows(*stages), before).tolist()
            points.append((round(MS * (time.monotonic() - began_s)), *rows))
        uploading.result()
    return points


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", type=Path, default=FIXTURES / "whisper-turbo-layout")
    parser.add_argument("--files", type=int, default=32)
    parser.add_argument("--file-s", type=int, default=300, help="a multiple of 30")
    parser.add_argument("--concurrency", type=int, default=16, help="requests at once")
    parser.add_argument("--repeats", type=int, default=2, help="of the upload; the best counts")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[32, 160], help="likewise")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the log goes beside it")
    given, flags = parser.parse_known_args()
    speech, audio_s = read_clip(SPEECH), given.files * given.file_s
    files = [
        np.resize(np.roll(speech, index * CLIP_RATE_HZ // 3), given.file_s * CLIP_RATE_HZ)
        for index in range(given.files)
    ]
    wavs = [wav_file(samples, CLIP_RATE_HZ) for samples in files]
    result = new_result("whisper-files", recorded({"stt": given.model}), flags=flags, server=[])
    result |= {"files": given.files, "file_s": given.file_s}
    with launch([given.model, *flags], given.output.with_suffix(".log")) as server:
        result["warm_up"] = trace(server, wavs, given.concurrency)
        print("warm-up (ms, windows encoded, decoder rows):", *result["warm_up"])
        for _ in range(given.repeats):
            with server.watching() as usage:
                run = asyncio.run(upload(server.url, wavs, given.concurrency))
            result["server"].append(run | usage)
            print(f"server: {audio_s / run['seconds']:.0f}x real time, {run}")
            print(describe_usage(usage), flush=True)
    write_result(result, given.output)
    if not given.batch_sizes:
        return 0
    from baselines import time_files

    result["pipeline"] = time_files(given.model, files, given.batch_sizes)
    for run in result["pipeline"]:
        print(f"pipeline: {audio_s / run['seconds']:.0f}x real time, {run}")
    ours_s, theirs_s = (min(r["seconds"] for r in result[side]) for side in ("server", "pipeline"))
    result["speed_up"] = round(theirs_s / ours_s, 2)
    write_result(result, given.output)
    print(f"speed-up {result['speed_up']}, goal {MIN_SPEED_UP}")
    return int(result["speed_up"] < MIN_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
