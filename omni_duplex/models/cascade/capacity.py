"""How many calls this machine can hear and speak for, when the chat model takes none of it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing, suppress

import numpy as np

from omni_duplex.audio.resample import resample
from omni_duplex.core.errors import SpeechCutShort
from omni_duplex.core.model import SpeechRequest, SpeechToText, TextToSpeech
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReadAloud, Sampling, Transcription

logger = logging.getLogger(__name__)

# The call that is planned for: so often, one utterance is heard and so much speech is made.
TURN_INTERVAL_S, ANSWER_S = 15, 8
# Turns queue behind each other as the load grows, and detection and sockets need time too.
TARGET_LOAD = 0.4
MIN_SESSIONS = 4  # as with a local chat model; it also covers a start on a busy machine
MAX_SESSIONS = 128  # beyond it the event loop binds, which is not measured here
_ROUNDS = 2  # the faster counts: the first may meet new shapes
_UTTERANCE = "I would like to know when my order will arrive, please."


async def measure_sessions(
    stt: SpeechToText,
    tts: TextToSpeech,
    batch_size: int,
    clock: Callable[[], float] = time.perf_counter,
) -> int:
    """Speak an utterance and transcribe it, `batch_size` at once, and scale that to calls."""
    hearing_s = speaking_s = float("inf")  # for one turn
    for _ in range(_ROUNDS):
        began_s = clock()
        clips = await asyncio.gather(*(_speak(tts) for _ in range(batch_size)))
        spoken_s = max(sum(map(len, clips)), 1) / OUTPUT_RATE_HZ
        speaking_s = min(speaking_s, (clock() - began_s) * ANSWER_S / spoken_s)
        heard = resample(clips[0], OUTPUT_RATE_HZ, stt.rate_hz)
        began_s, ticket = clock(), Ticket.issue(Priority.SESSION)
        await asyncio.gather(*(stt.transcribe(heard, Transcription(), ticket) for _ in clips))
        hearing_s = min(hearing_s, (clock() - began_s) / batch_size)
    fitting = int(TARGET_LOAD * TURN_INTERVAL_S / (hearing_s + speaking_s))
    sessions = min(max(fitting, MIN_SESSIONS), MAX_SESSIONS)
    logger.info(
        "A turn takes %.2f s to hear and %.2f s to speak here, so --max-sessions defaults to %d.",
        hearing_s,
        speaking_s,
        sessions,
    )
    return sessions


async def _speak(tts: TextToSpeech) -> Samples:
    request = SpeechRequest(ReadAloud(_UTTERANCE), sampling=Sampling(seed=0))
    pieces = [silence(0)]
    with suppress(SpeechCutShort):
        async with aclosing(tts.speak(request, Ticket.issue(Priority.SESSION))) as chunks:
            async for chunk in chunks:
                pieces.append(chunk.samples)
    return np.concatenate(pieces)
