"""A model that answers every frame, from a script, on a simulated clock."""

import asyncio
import itertools
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.core import events
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import Ending, InputRejected, UnitEnded
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.response import MAX_ENDLESS_CHARACTERS
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Duplex, Settings, UserMessage
from omni_duplex.runtime.continuous import ContinuousConversation, Said
from omni_duplex.runtime.input_pipeline import InputConfig
from tests.support.simulated_clock import SimulatedLoop

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FRAME_S, FRAME_SAMPLES = 0.08, 1920
CUT = Settings(turn_detection=None, duplex=Duplex(model_decides=True))
WHOLE = replace(CUT, duplex=Duplex(model_decides=True, is_continuous=True))
QUIET, LOUD = "_", "~"  # frames without a word


class Scripted(ContinuousConversation):
    frame_s = FRAME_S
    max_lag_s = 3

    def __init__(self, settings, script, step_s):
        super().__init__(InputConfig(24_000, None, 360, flags_speech=False), settings)
        self._script = itertools.chain(script, itertools.repeat(QUIET))
        self._step_s = step_s

    async def exchange(self, samples, ticket):
        await asyncio.sleep(self._step_s)
        word = next(self._script)
        level, has_word = 0.001 if word == QUIET else 0.2, word not in (QUIET, LOUD)
        return Said(np.full(FRAME_SAMPLES, level, np.float32), f" {word}" * has_word, has_word)


class Call:
    def __init__(self, conversation):
        self.session = Session(conversation, conversation.settings)
        self.told, self.leads_s = [], []
        self._conversation = conversation
        self._player = PlaybackClock()

    async def pump(self):
        while True:
            for event in self.session.observe(await self._conversation.next_output()):
                self.told.append(event)
                if isinstance(event, events.AudioDelta):
                    self._player.add(len(event.samples) / 24_000)
                    self.leads_s.append(self._player.left_s)

    async def send(self, frames, at_once=1, **hints):
        """Each piece takes as long as one frame."""
        for _ in range(frames // at_once):
            samples = np.zeros(at_once * FRAME_SAMPLES, np.float32)
            self.session.append_audio(Heard(samples, **hints))
            await asyncio.sleep(FRAME_S)

    def of(self, kind):
        return [each for each in self.told if isinstance(each, kind)]

    @property
    def responses(self):
        """The transcript, frames and ending of each that is done."""
        return [
            (done.output[0].text, done.output[0].audio_samples / FRAME_SAMPLES, done.outcome.ending)
            for done in self.of(events.ResponseDone)
        ]

    @property
    def levels(self):
        return [round(float(each.samples[0]), 3) for each in self.of(events.AudioDelta)]


@pytest.fixture
def hold(monkeypatch):
    def hold(settings, script, client, step_s=0.01):
        async def main():
            await (conversation := Scripted(settings, script, step_s)).start()
            call = Call(conversation)
            pump = asyncio.create_task(call.pump())
            await client(call)
            await asyncio.sleep(60)
            pump.cancel()
            await conversation.close()
            return call

        with asyncio.Runner(loop_factory=lambda: SimulatedLoop(monkeypatch)) as runner:
            return runner.run(main())

    return hold


def test_responses_are_cut_where_words_pause_and_the_sound_has_died(hold):
    script = [*"__a~~b", *QUIET * 9, "c", *QUIET * 20, *LOUD * 5, "d", *LOUD * 12, *QUIET * 9]
    script += ["e", *LOUD * 40]
    call = hold(CUT, script, lambda call: call.send(len(script)))
    done = Ending.COMPLETED
    assert call.responses == [(" a b c", 14 + 10, done), (" d", 13 + 4, done), (" e", 1 + 25, done)]


def test_one_response_has_every_frame_and_outlasts_a_commit(hold):
    async def client(call):
        await call.send(3)
        assert call.session.is_speaking
        await call.send(37)
        assert call.session.is_responding and not call.session.is_speaking
        call.session.commit_audio()

    call = hold(WHOLE, "_a~", client)
    assert call.levels == [0.001, 0.2, 0.2, *[0.001] * 37]
    assert len(call.of(events.ResponseCreated)) == 1 and not call.responses


def test_a_cut_response_outlasts_a_hiccup_and_ends_when_the_input_stops(hold):
    async def client(call):
        for pause_s in 1.5, 2.5, 0:
            await call.send(2)
            await asyncio.sleep(pause_s)
        call.session.commit_audio()

    done = Ending.COMPLETED
    assert hold(CUT, "abcdefg", client).responses == [(" a b c d", 4, done), (" e f", 2, done)]


@pytest.mark.parametrize("rest", [["c", "d.", LOUD], ["c", *QUIET * 10]])
def test_a_cancel_withholds_the_rest_of_the_sentence(hold, rest):
    async def client(call):
        await call.send(2)
        call.told += call.session.cancel_response()
        await call.send(30)

    script = ["a", "b", *rest, "e"]
    cancelled = " a b", 2, Ending.CLIENT_CANCELLED
    assert hold(CUT, script, client).responses == [cancelled, (" e", 11, Ending.COMPLETED)]
    whole = hold(WHOLE, script, client)
    assert len(whole.levels) == 32 and whole.levels[2:4] == [0, 0]
    assert [each.text for each in whole.of(events.TextDelta)] == [" a", " b", " e"]


def test_forced_listening_a_token_limit_and_text_alone(hold):
    settings = replace(CUT, duplex=replace(CUT.duplex, force_listen_count=1), max_output_tokens=2)
    script = ["a", "b.", "c", "d", "e.", "f"]
    call = hold(replace(settings, speaks=False), script, lambda call: call.send(20))
    assert call.responses == [(" c d", 0, Ending.MAX_OUTPUT_TOKENS), (" f", 0, Ending.COMPLETED)]


def test_what_it_cannot_do_is_refused_by_name(hold):
    async def client(call):
        with pytest.raises(Refused, match="cannot be made to answer"):
            call.session.create_response()
        with pytest.raises(Refused, match="no seeded text"):
            call.session.configure(replace(CUT, opening=UserMessage("Hello")))

    assert not hold(CUT, "", client).told


def test_an_endless_item_is_bounded_and_keeps_its_end(hold):
    words = [f"{n:01000}" for n in range(200)]

    async def client(call):
        await call.send(len(words))
        call.told += call.session.cancel_response()

    for speaks in True, False:
        ((text, _, _),) = hold(replace(WHOLE, speaks=speaks), words, client).responses
        assert len(text) <= MAX_ENDLESS_CHARACTERS and text.endswith(" ".join(words[-30:]))


def test_a_recording_sent_at_once_is_heard_whole_however_slow_the_model(hold):
    call = hold(WHOLE, "", lambda call: call.send(200, at_once=200), step_s=0.2)
    assert len(call.levels) == 200 and not call.of(InputRejected)


def test_a_model_that_cannot_keep_up_skips_input_and_says_so(hold):
    call = hold(WHOLE, "", lambda call: call.send(1000), step_s=0.12)
    units, skips = call.of(UnitEnded), call.of(InputRejected)
    assert max(each.latency_s for each in units[:-40]) < 3.3
    assert {each.code for each in skips} == {"input_audio_skipped"} and len(skips) < 10
    assert units[-1].unit_index == 999 and 600 < len(units) < 720


@pytest.mark.parametrize("word", [QUIET, "a"])
def test_where_the_server_plays_bursts_add_no_lasting_lag(hold, word):
    async def client(call):
        for _ in range(10):  # a second too much each time
            await call.send(13, at_once=13)
            await call.send(50)

    call = hold(replace(WHOLE, max_lead_s=30), [word] * 700, client)
    worst_s = max(each.latency_s for each in call.of(UnitEnded))
    if word == QUIET:  # pauses are left out
        assert max(call.leads_s) < 0.35 and worst_s < 0.2 and not call.of(InputRejected)
    else:
        assert max(call.leads_s) < 1.1 and worst_s < 4.2 and call.of(InputRejected)
