"""The contracts of `core.model`, as checks that every family must pass, even with random weights.

A family's test suite runs them all, outside any event loop, on a model that nothing else is using:

    @pytest.mark.parametrize("check", CHECKS)
    def test_conformance(model, check):
        if not CHECKS[check](model):
            pytest.skip("the model lacks this facet")
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import groupby
from typing import Any

import numpy as np

from omni_duplex.audio.files import decode_file
from omni_duplex.core.errors import Exhausted, Refused, SpeechCutShort
from omni_duplex.core.items import Message
from omni_duplex.core.model import Conversation, Heard, Model, ResponseRequest, SpeechRequest
from omni_duplex.core.outputs import Audio, Ended, Ending, Output, Scanned, SpeechEnded, UnitEnded
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Duplex, ReadAloud, Sampling, Settings, Transcription, Voice

__all__ = ["CHECKS"]

_SETTINGS = Settings(max_output_tokens=12)
_CONTINUOUS = Settings(turn_detection=None, duplex=Duplex(model_decides=True, is_continuous=True))
_SPEECH_S = 2
_QUIET_S = 0.3  # after this long without an output, no more is expected


@dataclass(frozen=True)
class _Check:
    facet: str
    run: Callable[[Model], Coroutine[Any, Any, None]]

    def __call__(self, model: Model, timeout_s: float = 300) -> bool:
        """False if the model lacks the facet. A broken contract is an `AssertionError`."""
        if applies := getattr(model.facets, self.facet) is not None:
            asyncio.run(self._run_and_settle(model, timeout_s))
        return applies

    async def _run_and_settle(self, model: Model, timeout_s: float) -> None:
        before, fault = dict(model.usage().cache_used_ratio), "an output never came"
        try:
            async with asyncio.timeout(timeout_s):
                await self.run(model)
                while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                    fault = f"tasks are left: {tasks}"  # a batch that had begun may still end
                    await asyncio.sleep(0.01)
        except TimeoutError as error:
            raise AssertionError(f"after {timeout_s:g} s, {fault}") from error
        after = model.usage().cache_used_ratio
        assert after == before, f"cache was not given back: {before} became {after}"


CHECKS: dict[str, _Check] = {}


def _check(facet: str) -> Callable[[Callable[[Model], Coroutine[Any, Any, None]]], _Check]:
    return lambda run: CHECKS.setdefault(f"{facet}.{run.__name__[1:]}", _Check(facet, run))


def _speech(rate_hz: int) -> Samples:
    """Speech, without a pause from its first sample to its last."""
    data = files("omni_duplex").joinpath("bench/data/speech.flac").read_bytes()
    return decode_file(data, rate_hz, 60, "speech")[: _SPEECH_S * rate_hz]


def _join_audio(pieces: list[Samples], source: object) -> Samples:
    assert all(each.dtype == np.float32 and each.ndim == 1 for each in pieces), "not mono float32"
    samples = np.concatenate([silence(0), *pieces])
    assert (np.abs(samples) <= 1).all(), "audio is not finite and within [-1, 1]"
    assert samples.any(), f"no audio from {source}"
    return samples


async def _assert_refused(work: Awaitable[object], kind: type[Refused], what: str) -> None:
    with suppress(kind):
        await work
        raise AssertionError(f"{what} did not raise {kind.__name__}")


async def _open(
    model: Model, stack: AsyncExitStack, settings: Settings = _SETTINGS
) -> Conversation:
    conversation = await model.conversations.open(settings)
    stack.push_async_callback(conversation.close)
    return conversation


async def _until(conversation: Conversation, *kinds: type, of: str | None = None) -> list[Output]:
    """Up to and including the first output of those kinds, of that response if one is named."""
    outputs: list[Output] = []
    while not (outputs and isinstance(outputs[-1], kinds) and of in (None, _id(outputs[-1]))):
        outputs.append(await conversation.next_output())
    return outputs


async def _rest(conversation: Conversation) -> list[Output]:
    outputs = []
    with suppress(TimeoutError):
        while True:
            outputs.append(await asyncio.wait_for(conversation.next_output(), _QUIET_S))
    return outputs


def _id(output: Output) -> str | None:
    return getattr(output, "response_id", None)


def _ask(conversation: Conversation, name: str, seed: int = 0) -> None:
    """A spoken turn, since a model need not take typed ones, and a request to answer it."""
    speech = _speech(conversation.rate_hz)
    item = Message(name, "user", None, True, audio_samples=len(speech), clip_id=name)
    conversation.tell(item)
    conversation.add_clip(name, speech)
    settings = replace(_SETTINGS, sampling=Sampling(seed=seed))
    conversation.respond(ResponseRequest(name, settings, (item,)))


@_check("conversations")
async def _admission(model: Model) -> None:
    async with AsyncExitStack() as stack:
        opened = [await _open(model, stack) for _ in range(model.max_sessions)]
        await _assert_refused(_open(model, stack), Exhausted, "a session too many")
        for _ in range(2):  # closing twice frees one slot
            await opened[0].close()
        try:
            await _open(model, stack)
        except Exhausted:
            raise AssertionError("a closed session's slot is not free") from None
        await _assert_refused(_open(model, stack), Exhausted, "a session too many")


@_check("conversations")
async def _responses(model: Model) -> None:
    if model.capabilities.speaks_continuously:
        return await _endless_response(model)
    names, outputs = ["a", "b", "c"], []  # several, since random weights may end one at once
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack)
        for seed, name in enumerate(names):
            _ask(conversation, name, seed)
            outputs += await _until(conversation, Ended, of=name)
        outputs += await _rest(conversation)
    endings = [each for each in outputs if isinstance(each, Ended)]
    assert [_id(each) for each in endings] == names, f"not one Ended each: {endings}"
    assert all(each.ending is not Ending.FAILED for each in endings), f"one failed: {endings}"
    for _, own in groupby(filter(_id, outputs), _id):
        assert isinstance([*own][-1], Ended), "a response has output after its Ended"
    _join_audio([each.samples for each in outputs if isinstance(each, Audio)], "three responses")
    return None


async def _endless_response(model: Model) -> None:
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack, _CONTINUOUS)
        with suppress(Refused):
            conversation.respond(ResponseRequest("a", _CONTINUOUS, ()))
            raise AssertionError("a model without turns took a request to respond")
        heard, outputs = await _hear_frames(model, conversation, 5)
        conversation.flush()
        outputs += await _rest(conversation)
    assert len({_id(each) for each in outputs} - {None}) == 1, "not one response"
    assert not any(isinstance(each, Ended) for each in outputs), "the response ended"
    said = _join_audio([each.samples for each in outputs if isinstance(each, Audio)], "5 frames")
    assert len(said) * conversation.rate_hz == heard * OUTPUT_RATE_HZ, "not as much said as heard"


async def _hear_frames(
    model: Model, conversation: Conversation, count: int
) -> tuple[int, list[Output]]:
    """How many samples they are, and their outputs."""
    size = count * round((model.conversations.frame_s or 0) * conversation.rate_hz)
    conversation.hear(Heard(np.resize(_speech(conversation.rate_hz), size)))
    return size, [each for _ in range(count) for each in await _until(conversation, UnitEnded)]


async def _cancel_endless_response(model: Model) -> None:
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack, _CONTINUOUS)
        _, before = await _hear_frames(model, conversation, 2)
        conversation.cancel(first := next(filter(None, map(_id, before))))
        _, after = await _hear_frames(model, conversation, 2)
    assert first not in map(_id, after), "a cancelled response went on"
    assert any(map(_id, after)), "no response followed the cancelled one"


@_check("conversations")
async def _cancel(model: Model) -> None:
    if model.capabilities.speaks_continuously:
        return await _cancel_endless_response(model)
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack)
        _ask(conversation, "a")
        conversation.cancel("a")
        conversation.hear(Heard(silence(2 * conversation.rate_hz)))
        outputs = await _until(conversation, Scanned) + await _rest(conversation)
        _ask(conversation, "b")
        outputs += await _until(conversation, Audio, Ended, of="b")
        conversation.cancel("b")
        _ask(conversation, "c")
        conversation.cancel("b")  # no longer in progress, so it must not touch the next
        outputs += await _until(conversation, Ended, of="c") + await _rest(conversation)
    order = [name for name, _ in groupby(filter(_id, outputs), _id)]
    assert order == ["b", "c"], f"a cancelled response went on: {order}"
    endings = {each.ending for each in outputs if isinstance(each, Ended)}
    assert endings <= {Ending.COMPLETED, Ending.MAX_OUTPUT_TOKENS}, f"ended as {endings}"
    return None


@_check("conversations")
async def _positions(model: Model) -> None:
    """They count samples at the model's rate, and none of an append that was refused."""
    rate_hz = model.conversations.rate_hz
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack)
        with suppress(Refused):
            conversation.hear(Heard(silence(3600 * rate_hz)))
            raise AssertionError("an hour of audio in one append was not refused")
        conversation.hear(Heard(np.pad(_speech(rate_hz), (2 * rate_hz, 2 * rate_hz))))
        *_, ended = await _until(conversation, SpeechEnded)
    assert isinstance(ended, SpeechEnded) and conversation.rate_hz == rate_hz
    end_s, due_s = ended.end_sample / rate_hz, 2 + _SPEECH_S + 0.5  # the default silence
    assert abs(end_s - due_s) < 0.25, f"the turn ended at {end_s:.2f} s, not at {due_s} s"


@_check("conversations")
async def _frames(model: Model) -> None:
    frame_s, outputs = model.conversations.frame_s, []
    settings = _CONTINUOUS if model.capabilities.speaks_continuously else _SETTINGS
    async with AsyncExitStack() as stack:
        conversation = await _open(model, stack, settings)
        assert conversation.is_duplex == (frame_s is not None), "is_duplex contradicts frame_s"
        if frame_s is None:
            return
        size = round(frame_s * conversation.rate_hz)
        for count in 1, size - 2, 1, 2 * size + 7, size // 2:  # three frames and a part
            conversation.hear(Heard(silence(count)))
        for _ in range(3):
            outputs += await _until(conversation, UnitEnded)
        early = [each for each in await _rest(conversation) if isinstance(each, UnitEnded)]
        conversation.flush()
        assert not early, "more UnitEnded than whole frames"
        outputs += await _until(conversation, UnitEnded) + await _rest(conversation)
    indices = [each.unit_index for each in outputs if isinstance(each, UnitEnded)]
    assert indices == [0, 1, 2, 3], f"four frames gave the UnitEnded {indices}"


@_check("conversations")
async def _close_in_mid_work(model: Model) -> None:
    for has_begun in False, True:
        async with AsyncExitStack() as stack:
            conversation = await _open(model, stack)
            is_asked = not model.capabilities.speaks_continuously
            if is_asked:
                _ask(conversation, "a")
            conversation.hear(Heard(_speech(conversation.rate_hz)))
            if has_begun:
                await _until(conversation, Audio, Ended if is_asked else UnitEnded)


async def _speak(model: Model, voice: Voice, *, whole: bool = True) -> Samples:
    request = SpeechRequest(ReadAloud("Good morning to you."), voice, Sampling(seed=1), 40)
    pieces = []
    with suppress(SpeechCutShort):
        speech = model.text_to_speech.speak(request, Ticket.issue(Priority.BACKGROUND))
        async with aclosing(speech) as chunks:
            async for chunk in chunks:
                pieces.append(chunk.samples)
                if len(chunk.samples) and not whole:
                    break
    return _join_audio(pieces, voice)


@_check("text_to_speech")
async def _voices(model: Model) -> None:
    """Each generator is closed at its first audio, which must free everything."""
    assert model.voices, "no voice is named"
    for name in model.voices:
        await _speak(model, Voice(name), whole=False)


@_check("text_to_speech")
async def _seed(model: Model) -> None:
    first, again = [await _speak(model, Voice(name)) for name in (None, model.voices[0])]
    is_same = first.shape == again.shape and np.allclose(first, again, atol=1e-3)
    assert is_same, "one seed gave two results in the default voice"


@_check("text_to_speech")
async def _speed(model: Model) -> None:
    slow, fast = [len(await _speak(model, Voice(speed=speed))) for speed in (0.75, 1.5)]
    assert 1.4 < slow / fast < 2.6, f"twice the speed turned {slow} samples into {fast}"


async def _transcribe(model: Model, samples: Samples, language: str | None = None) -> str:
    ticket = Ticket.issue(Priority.BACKGROUND)
    return (await model.speech_to_text.transcribe(samples, Transcription(language), ticket)).text


@_check("speech_to_text")
async def _silence(model: Model) -> None:
    for count in 0, 1, 3 * model.speech_to_text.rate_hz:
        text = await _transcribe(model, silence(count))
        assert not text, f"silence became {text!r}"


@_check("speech_to_text")
async def _unknown_language(model: Model) -> None:
    speech = _speech(model.speech_to_text.rate_hz)
    await _assert_refused(_transcribe(model, speech, "zz"), Refused, "an unknown language")
    with suppress(Refused):
        model.speech_to_text.check(Transcription("zz"))
        raise AssertionError("check did not refuse an unknown language")


@_check("speech_to_text")
async def _cancelling(model: Model) -> None:
    speech = _speech(model.speech_to_text.rate_hz)
    before = await _transcribe(model, speech)
    for after_s in 0, 0.01, 0.1:
        with suppress(TimeoutError):
            await asyncio.wait_for(_transcribe(model, speech), after_s + 1e-6)
    assert await _transcribe(model, speech) == before, "cancelling changed a later transcript"
