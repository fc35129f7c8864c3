"""The real cascade under core's Session, without a socket."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.audio.resample import resample
from omni_duplex.core import events
from omni_duplex.core.errors import Exhausted, Refused, SetupError
from omni_duplex.core.items import Message, new_id
from omni_duplex.core.model import Heard, SpeechRequest
from omni_duplex.core.outputs import Ending
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.core.session import Session
from omni_duplex.core.settings import (
    Duplex,
    Instructions,
    ReadAloud,
    Sampling,
    Settings,
    Transcription,
    UserMessage,
)
from omni_duplex.engine.decoder_stage import DecoderStage
from omni_duplex.models import load_model, piper
from omni_duplex.models.cascade import conversation as cascade_conversation
from omni_duplex.models.cascade.local_chat import LocalChat
from omni_duplex.models.cascade.prompt import Window
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.whisper import RATE_HZ as RATE
from omni_duplex.models.whisper.decoding import GreedyDecoder
from omni_duplex.models.whisper.transcriber import Transcriber
from omni_duplex.runtime.vad import VoiceDetector
from tests.support.cascade import shared_cascade, speech
from tests.support.priority import background, record_priorities, urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

BASE = Settings(
    Instructions("Be brief."),
    speaks=False,
    transcription=Transcription(),
    sampling=Sampling(temperature=0, seed=0),
    max_output_tokens=10,
)
QUESTION = "What is the capital of France?"


class Talk:
    def __init__(self, conversation, settings):
        self.conversation = conversation
        self.session = Session(conversation, settings)
        self.log = []

    def hear(self, samples, **hints):
        self.log += self.session.append_audio(Heard(samples, **hints))

    def ask(self, text, **response):
        self.session.create_item(Message(new_id("item"), "user", text))
        self.log += self.session.create_response(**response)

    async def step(self):
        self.log += self.session.observe(await self.conversation.next_output())

    async def next(self, kind):
        count = len(self.of(kind))
        async with asyncio.timeout(120):
            while len(self.of(kind)) == count:
                await self.step()
        return self.of(kind)[count]

    async def answer(self):
        return "".join(item.text for item in (await self.next(events.ResponseDone)).output)

    async def settle(self):
        """Read until the detector has caught up with what was heard."""
        while self.conversation.input._unscanned_samples:
            await asyncio.sleep(0.002)
            while self.conversation.outputs._outputs:
                await self.step()

    def of(self, kind):
        return [event for event in self.log if isinstance(event, kind)]


@asynccontextmanager
async def talking(**changes):
    settings = replace(BASE, **changes)
    conversation = await shared_cascade().conversations.open(settings)
    try:
        yield Talk(conversation, settings)
    finally:
        await conversation.close()


@pytest.fixture
def fed(monkeypatch):
    """The tokens that reach the language model."""
    shared_cascade()
    tokens, run = [], DecoderStage.run

    def spy(stage, items):
        tokens.extend(token for item in items for token in item.tokens)
        return run(stage, items)

    monkeypatch.setattr(DecoderStage, "run", spy)
    return tokens


@pytest.fixture
def transcribed(monkeypatch):
    """The clips that reach Whisper."""
    clips, decode = [], GreedyDecoder.decode

    def spy(decoder, samples, *arguments):
        clips.append(samples)
        return decode(decoder, samples, *arguments)

    monkeypatch.setattr(GreedyDecoder, "decode", spy)
    return clips


@pytest.fixture
def answered(monkeypatch):
    """The last item of each question to the chat model. No guess expires."""
    shared_cascade()
    texts, answer = [], LocalChat.answer

    def spy(chat, question, next_ticket):
        texts.append(question.items[-1].text)
        return answer(chat, question, next_ticket)

    monkeypatch.setattr(LocalChat, "answer", spy)
    monkeypatch.setattr(cascade_conversation, "_GUESS_KEPT_S", 600)
    return texts


async def pause_after(talk, text):
    """Until the answer that the pause began has its first token."""
    talk.hear(speech(text, RATE, pause_s=0.25))
    await talk.settle()
    async with asyncio.timeout(120):
        while not ((guess := talk.conversation._guess) and guess.reply.text):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert not talk.conversation.outputs._outputs and not talk.of(events.ResponseCreated)
    return guess


@pytest.mark.parametrize("speaks", [False, True])
async def test_the_answer_begun_in_the_closing_pause_is_the_turns_own(answered, speaks):
    async with talking(speaks=speaks) as talk:
        await pause_after(talk, QUESTION)
        talk.hear(silence(RATE))
        assert "Paris" in await talk.answer()
        assert bool(talk.of(events.AudioDelta)) == speaks
    assert answered == [QUESTION]


@pytest.mark.parametrize("change", ["speech", "item", "settings", "clear", "time"])
async def test_it_is_thrown_away_when_it_no_longer_fits(answered, change):
    async with talking() as talk:
        guess = await pause_after(talk, "What is the capital?")
        match change:
            case "speech":
                talk.hear(speech("Of Italy, I mean.", RATE))
                await talk.settle()
            case "item":
                talk.session.create_item(Message("place", "user", "I am in Italy."))
            case "settings":
                talk.session.configure(replace(BASE, max_output_tokens=9))
            case "clear":
                talk.session.clear_audio()
                talk.hear(speech(QUESTION, RATE))
            case "time":
                guess.expiry._run()
        talk.hear(silence(RATE))
        assert await talk.answer()
        assert guess.outcome.cancelled() and len(talk.of(events.ResponseCreated)) == 1
        assert len(answered) > 1 and answered[-1] == talk.of(events.InputTranscribed)[-1].transcript


async def test_a_guess_that_fails_leaves_the_turn_its_answer(answered, monkeypatch):
    async with talking() as talk:
        with monkeypatch.context() as patch:
            patch.setattr(Window, "fit", lambda *_: 1 / 0)
            talk.hear(speech(QUESTION, RATE, pause_s=0.25))
            while not (guess := talk.conversation._guess):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert isinstance(await guess.outcome, ZeroDivisionError)
        talk.hear(silence(RATE))
        assert "Paris" in await talk.answer()


async def test_a_committed_turn_is_due_to_be_transcribed_at_once(monkeypatch):
    is_due, decode = [], GreedyDecoder.decode

    def spy(decoder, *arguments):
        is_due.append(arguments[-1].deadline_s <= time.monotonic())
        return decode(decoder, *arguments)

    monkeypatch.setattr(GreedyDecoder, "decode", spy)
    async with talking(turn_detection=None) as talk:
        talk.hear(speech(QUESTION, RATE))
        talk.session.commit_audio()
        await talk.next(events.InputTranscribed)
    assert is_due == [True]


async def test_a_turn_feeds_the_model_only_what_is_new(fed):
    async with talking() as talk:
        for question in (QUESTION, "And of Italy?"):
            await talk.conversation._preparing
            before = len(fed)
            talk.ask(question)
            done = await talk.next(events.ResponseDone)
            assert len(fed) - before - done.outcome.output_tokens < 16 < done.outcome.input_tokens
        assert "Rome" in done.output[0].text


async def test_a_long_prompt_takes_turns_with_another_sessions_answer(fed):
    async with talking() as long, talking(speaks=True, max_output_tokens=2) as short:
        await asyncio.gather(long.conversation._preparing, short.conversation._preparing)
        long.ask("word " * 1400)
        short.ask(QUESTION)
        await short.next(events.AudioDelta)
        assert len(fed) < 1400


async def test_new_instructions_reach_the_model():
    async with talking() as talk:
        talk.session.configure(
            replace(BASE, instructions=Instructions("Your name is Bartholomew."))
        )
        talk.ask("What is your name?")
        assert "Bartholomew" in await talk.answer()


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_turn_is_transcribed_during_its_closing_silence(transcribed, goes_on):
    async def stream(samples):
        for start in range(0, len(samples), RATE // 10):
            talk.hear(samples[start : start + RATE // 10])
            await talk.settle()

    async with talking(max_output_tokens=1) as talk:
        if goes_on:
            await stream(speech("Good morning,", pause_s=0.25))
        await stream(speech(QUESTION, pause_s=1))
        while not talk.of(events.InputTranscribed):
            await talk.step()
    (heard,), (turn,) = talk.of(events.InputTranscribed), talk.of(events.ItemAdded)
    assert "capital of France" in heard.transcript
    assert ("morning" in heard.transcript) == goes_on
    assert len(transcribed[-1]) < turn.item.audio_samples - RATE // 5


async def test_committed_noise_gets_no_words_and_no_answer(transcribed):
    async with talking(turn_detection=None) as talk:
        talk.hear(np.random.default_rng(0).normal(0, 0.05, 2 * RATE).astype(np.float32))
        talk.session.commit_audio()
        talk.session.create_response()
        done = await talk.next(events.ResponseDone)
    assert (done.output, done.outcome.ending) == ((), Ending.COMPLETED)
    assert talk.of(events.InputTranscribed)[0].transcript == ""
    assert not transcribed


async def test_a_commit_in_mid_speech_is_used_and_starts_no_second_turn():
    async with talking() as talk:
        talk.hear(speech(QUESTION))
        await talk.next(events.SpeechStarted)
        talk.session.commit_audio()
        talk.hear(silence(2 * RATE))
        assert "France" in (await talk.next(events.InputTranscribed)).transcript
        await talk.settle()
        assert not talk.of(events.ResponseCreated)


async def test_seeded_text_is_answered_once_after_the_forced_seconds_and_remembered():
    seeded = {"opening": UserMessage(QUESTION), "duplex": Duplex(force_listen_count=2)}
    async with talking(**seeded) as talk:
        talk.hear(silence(2 * RATE))
        talk.hear(silence(RATE), force_listen=True)
        await talk.settle()
        assert not talk.log
        talk.hear(silence(RATE // 5))
        assert "Paris" in await talk.answer()
        talk.hear(silence(3 * RATE))
        await talk.settle()
        assert len(talk.of(events.ResponseCreated)) == 1
        talk.ask("And of Italy?")
        await talk.answer()
        assert talk.conversation._items[0].text == QUESTION


async def test_base_reads_its_text_aloud_once_and_only_after_the_first_append(fed):
    text = "The weather is **lovely** today. Let us walk to the river."
    async with talking(opening=ReadAloud(text), speaks=True) as talk:
        await talk.conversation._preparing
        assert not talk.conversation.outputs._outputs
        fed.clear()
        talk.hear(silence(RATE // 5))
        assert await talk.answer() == text
        talk.hear(silence(3 * RATE))
        await talk.settle()
    assert len(talk.of(events.ResponseCreated)) == 1
    assert not fed
    audio = np.concatenate([event.samples for event in talk.of(events.AudioDelta)])
    heard = await shared_cascade().speech_to_text.transcribe(
        resample(audio, OUTPUT_RATE_HZ, RATE), Transcription(), urgent()
    )
    assert "is lovely today" in heard.text
    assert "river" in heard.text


@pytest.mark.parametrize("opening", [ReadAloud(QUESTION), UserMessage(QUESTION)])
async def test_a_cancelled_seed_never_starts_again(opening):
    async with talking(opening=opening, speaks=True) as talk:
        talk.hear(silence(RATE // 5))
        talk.session.cancel_response()
        talk.session.configure(replace(talk.session.settings, speaks=False))
        talk.hear(silence(3 * RATE))
        await talk.settle()
        assert len(talk.of(events.ResponseCreated)) == 1


async def test_a_commit_that_asks_for_a_response_adds_none_to_the_seeds():
    async with talking(opening=UserMessage(QUESTION)) as talk:
        talk.hear(silence(RATE // 5))
        talk.log += talk.session.respond_unless_busy()
        assert "Paris" in await talk.answer()
        assert len(talk.of(events.ResponseCreated)) == 1


async def test_out_of_band_responses_overlap_and_take_no_sessions_place():
    model = shared_cascade()
    async with talking(max_output_tokens=8) as talk:
        for country in ("Italy", "Spain"):
            question = Message("q", "user", f"What is the capital of {country}?")
            talk.session.create_response(items=(question,), out_of_band=True)
        talk.ask(QUESTION)
        await talk.next(events.TextDelta)
        others = [await model.conversations.open(BASE) for _ in range(model.max_sessions - 1)]
        with pytest.raises(Exhausted):
            await model.conversations.open(BASE)
        await asyncio.gather(*(other.close() for other in others))
        answers = "".join([await talk.answer() for _ in range(3)])
    assert all(city in answers for city in ("Rome", "Madrid", "Paris"))
    assert model.usage().cache_used_ratio == {"llm": 0}


async def test_max_output_tokens_ends_a_response_as_incomplete():
    async with talking(max_output_tokens=3) as talk:
        talk.ask(QUESTION)
        outcome = (await talk.next(events.ResponseDone)).outcome
    assert (outcome.ending, outcome.output_tokens) == (Ending.MAX_OUTPUT_TOKENS, 3)


async def test_a_seed_repeats_a_sampled_answer():
    answers = []
    for seed in (1, 1, 2):
        async with talking(sampling=Sampling(2, 0, 1, seed=seed), max_output_tokens=5) as talk:
            await talk.conversation._preparing
            talk.ask("Say something.")
            answers.append(await talk.answer())
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.parametrize(("stage", "method"), [(DecoderStage, "run"), (Transcriber, "transcribe")])
async def test_a_failed_step_ends_only_that_response(monkeypatch, stage, method):
    def fail(*_):
        raise RuntimeError("secret detail")

    async with talking() as talk:
        with monkeypatch.context() as patch:
            patch.setattr(stage, method, fail)
            talk.hear(speech("Good morning.", pause_s=1))
            outcome = (await talk.next(events.ResponseDone)).outcome
        assert outcome.ending is Ending.FAILED
        assert "secret" not in outcome.error
        talk.ask(QUESTION)
        assert await talk.answer()


async def test_a_failed_detector_ends_the_session_rather_than_leaving_it_deaf(monkeypatch):
    async with talking() as talk:
        monkeypatch.setattr(VoiceDetector, "_rate_all", lambda *_: 1 / 0)
        talk.hear(silence(RATE))
        with pytest.raises(ZeroDivisionError):
            await talk.next(events.SpeechStarted)


async def test_pending_input_is_bounded_and_a_cancel_still_acts(fed):
    async with talking(max_output_tokens=None) as talk:
        talk.ask("Tell me a long story.")
        await talk.next(events.TextDelta)
        talk.conversation.hear(Heard(silence(360 * RATE)))
        with pytest.raises(Refused, match="send more slowly"):
            talk.conversation.hear(Heard(silence(RATE)))
        talk.session.cancel_response()
        before = len(fed)
        await talk.settle()
        assert len(fed) - before <= 1
        talk.conversation.hear(Heard(silence(RATE)))


async def test_closing_in_mid_response_leaves_no_task_and_no_cache():
    tasks = asyncio.all_tasks()
    async with talking(speaks=True) as talk:
        talk.ask("Tell me a story.")
        await talk.next(events.AudioDelta)
        talk.hear(speech(QUESTION, pause_s=0.3))
    await asyncio.wait_for(shared_cascade()._engine.scheduler._pump, 30)
    assert asyncio.all_tasks() == tasks
    assert shared_cascade().usage().cache_used_ratio == {"llm": 0}


@pytest.mark.parametrize(
    "change",
    [{"instructions": Instructions("word " * 3000)}, {"transcription": Transcription("klingon")}],
)
async def test_settings_that_cannot_work_are_refused(change):
    with pytest.raises(Refused):
        await shared_cascade().conversations.open(replace(BASE, **change))
    assert shared_cascade().usage().cache_used_ratio == {"llm": 0}
    async with talking() as talk:
        with pytest.raises(Refused):
            talk.session.configure(replace(BASE, **change))


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(piper, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"pip install 'omni-duplex\[cascade\]'"):
        load_model(ModelOptions())


async def test_a_spoken_turn_goes_before_requests_for_speech_and_transcripts(monkeypatch):
    model, question = shared_cascade(), speech(QUESTION)
    async with talking(speaks=True, turn_detection=None) as talk:
        await talk.conversation._preparing
        in_background = record_priorities(monkeypatch)
        talk.hear(question)
        talk.session.commit_audio()
        talk.session.create_response()
        await talk.next(events.ResponseDone)
        assert in_background == {False}
    for request in (
        model.speech_to_text.transcribe(question, Transcription(), background()),
        anext(model.text_to_speech.speak(SpeechRequest(ReadAloud("Hi.")), background())),
    ):
        in_background.clear()
        await request
        assert in_background == {True}
