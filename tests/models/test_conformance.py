"""Every installed family passes the conformance suite, and broken ones do not."""

import asyncio
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Capabilities, Facets, Model, Recognition, SpeechChunk
from omni_duplex.core.outputs import Ended, SpeechEnded, UnitEnded
from omni_duplex.models import ModelOptions, load_model, registry
from omni_duplex.models.conformance import CHECKS
from omni_duplex.runtime.frame_loop import DuplexConversation
from omni_duplex.runtime.resources import Resources
from tests.support import kokoro
from tests.support.cascade import shared_cascade
from tests.support.echo_family import BEEP, Echo, EchoConversation, EchoFamily
from tests.support.marks import hardware_marks

TINY = Path(__file__).parents[1] / "fixtures/minicpmo-tiny"
CONVERSES, SPEAKS, TRANSCRIBES = "conversations", "text_to_speech", "speech_to_text"
CPU = [pytest.mark.core_model, pytest.mark.cpu]
CARDS = hardware_marks(res={"cuda": ["H100", "H800", "B200"], "npu": "A3"}, num_cards=1)

# A family's model, its facets, and the level at which it runs on a card, if it can.
CASES = {
    "cascade": ("cascade", {CONVERSES, SPEAKS, TRANSCRIBES}, pytest.mark.advanced_model),
    "kokoro": (None, {SPEAKS}, None),  # a folder that is made when it is needed
    "minicpmo": (str(TINY), {CONVERSES, SPEAKS}, pytest.mark.core_model),
    "moshi": (str(TINY.parent / "moshi-tiny/personaplex"), {CONVERSES}, pytest.mark.core_model),
    "piper": ("en_US-ljspeech-medium", {SPEAKS}, None),
    "qwen3_tts": (
        str(TINY.parent / "qwen3-tts-tiny/custom-voice"),
        {SPEAKS},
        pytest.mark.core_model,
    ),
    "whisper": ("openai/whisper-tiny", {TRANSCRIBES}, pytest.mark.advanced_model),
    "echo": ("echo", {CONVERSES}, None),
}


def cases():
    for family, (_, facets, level) in CASES.items():
        places = {"cpu": CPU} | ({"card": [level, *CARDS]} if level else {})
        for place, marks in places.items():
            for check in (each for each in CHECKS if each.split(".")[0] in facets):
                yield pytest.param(family, check, marks=marks, id=f"{family}-{place}-{check}")


def load(family, platform="cpu", model=None):
    options = ModelOptions(
        model or CASES[family][0], platform, "float32", max_sessions=2, max_context=2048
    )
    installed = registry.families() | {"echo": EchoFamily()}
    with patch.object(registry, "families", lambda: installed):
        return load_model(options)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Gives a family's model, and closes the one before it."""
    models = {}

    def get(*key):
        if key not in models:
            while models:
                models.popitem()[1].close()
            is_kokoro = key[0] == "kokoro"
            folder = is_kokoro and kokoro.checkpoint(tmp_path_factory.mktemp("kokoro"), ["af_new"])
            models[key] = load(*key, folder and str(folder))
        return models[key]

    yield get
    for model in models.values():
        model.close()


@pytest.mark.parametrize(("family", "check"), list(cases()))
def test_conformance(loaded, platform_name, family, check):
    is_shared = (family, platform_name) == ("cascade", "cpu")
    model = shared_cascade() if is_shared else loaded(family, platform_name)
    assert {name for name, facet in vars(model.facets).items() if facet} == CASES[family][1]
    assert CHECKS[check](model)


@pytest.mark.core_model
@pytest.mark.cpu
def test_every_installed_family_has_a_case():
    assert registry.families().keys() == CASES.keys() - {"echo"}


@pytest.mark.core_model
@pytest.mark.cpu
def test_a_check_says_that_the_model_lacks_its_facet(loaded):
    assert not CHECKS["text_to_speech.seed"](loaded("echo", "cpu"))


class Overbooks(EchoConversation):
    async def start(self):
        self._model.sessions.discard(self)
        await super().start()


class KeepsItsSlot(EchoConversation):
    close = DuplexConversation.close


class LeavesItsTasks(EchoConversation):
    async def close(self):
        self._model.sessions.discard(self)


class IgnoresCancel(EchoConversation):
    def cancel(self, response_id):
        pass


class KeepsRefusedAudio(EchoConversation):
    def hear(self, heard):
        try:
            super().hear(heard)
        except Refused:
            super().hear(replace(heard, samples=heard.samples[: self.rate_hz]))
            raise


class PadsEveryAppend(EchoConversation):
    def hear(self, heard):
        super().hear(heard)
        self.flush()


class SaysNaN(EchoConversation):
    async def finish_turn(self, ticket):
        return BEEP * np.nan


def rewriting(kind, rewrite):
    """A conversation that gives `rewrite(output)`, a list, for each output of that kind."""

    class Rewriting(EchoConversation):
        waiting = ()

        async def next_output(self):
            while not self.waiting:
                output = await super().next_output()
                self.waiting = rewrite(output) if isinstance(output, kind) else [output]
            return self.waiting.pop()

    return Rewriting


def at_16_khz(ended):
    return [SpeechEnded(ended.end_sample * 2 // 3)]


@pytest.mark.advanced_model
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("broken", "check", "complaint"),
    [
        (Overbooks, "admission", "did not raise Exhausted"),
        (KeepsItsSlot, "admission", "slot is not free"),
        (KeepsItsSlot, "close_in_mid_work", "cache was not given back"),
        (LeavesItsTasks, "close_in_mid_work", "tasks are left"),
        (IgnoresCancel, "cancel", "cancelled response went on"),
        (SaysNaN, "responses", "not finite"),
        (rewriting(Ended, lambda each: [each, each]), "responses", "not one Ended each"),
        (rewriting(Ended, lambda _: []), "responses", "never came"),
        (rewriting(SpeechEnded, at_16_khz), "positions", "the turn ended at 3"),
        (KeepsRefusedAudio, "positions", "the turn ended at 5"),
        (PadsEveryAppend, "frames", "more UnitEnded"),
        (rewriting(UnitEnded, lambda each: [replace(each, unit_index=0)]), "frames", "four frames"),
    ],
)
def test_a_broken_conversation_is_caught(monkeypatch, broken, check, complaint):
    monkeypatch.setattr(Echo, "conversation", broken)
    waits = complaint in ("tasks are left", "never came")
    with closing(load("echo")) as model, pytest.raises(AssertionError, match=complaint):
        CHECKS[f"conversations.{check}"](model, timeout_s=2 if waits else 120)


class Careless:
    """Breaks every contract of both speech facets."""

    capabilities, voices, rate_hz = Capabilities(), ("one", "mute"), 8000
    is_busy = False

    async def speak(self, request, ticket):
        if request.voice.name != "mute":
            yield SpeechChunk(np.random.default_rng().permutation(BEEP))

    def check(self, options):
        pass

    async def transcribe(self, samples, options, ticket, detection=None):
        was_busy, self.is_busy = self.is_busy, True
        await asyncio.sleep(0.2)
        self.is_busy = False
        return Recognition("Left over." if was_busy else "Thank you.")


@pytest.mark.core_model
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        ("text_to_speech.voices", "no audio from .*mute"),
        ("text_to_speech.seed", "two results"),
        ("text_to_speech.speed", "twice the speed"),
        ("speech_to_text.silence", "silence became"),
        ("speech_to_text.unknown_language", "did not raise Refused"),
        ("speech_to_text.cancelling", "changed a later transcript"),
    ],
)
def test_a_broken_speech_facet_is_caught(check, complaint):
    model = Model("careless", Facets(None, Careless(), Careless()), Resources(None))
    with pytest.raises(AssertionError, match=complaint):
        CHECKS[check](model)
