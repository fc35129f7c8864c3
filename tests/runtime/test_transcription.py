"""Sessions that only transcribe: the words are a script, and the audio and detector are real."""

import asyncio
import base64
from contextlib import closing

import numpy as np
import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.core.model import Recognition
from omni_duplex.core.pcm import silence
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.runtime.resources import Resources
from omni_duplex.runtime.transcription import TranscriptionSessions, words_after
from tests.support.live import sdk_of
from tests.support.minicpmo import speech
from tests.support.realtime import GA_EVENT, of_type, raw_client, sdk_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

DELTA = "conversation.item.input_audio_transcription.delta"
COMPLETED = "conversation.item.input_audio_transcription.completed"
MANUAL = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}


class Listener(ScriptedModel):
    """It hears the next of `transcripts`, or else a word for each whole second."""

    def __init__(self, resources):
        super().__init__(max_sessions=1)
        self.transcripts, self.lengths_s = [], []
        self.transcribing = TranscriptionSessions(self, resources, 360)

    def check(self, options):
        pass

    async def transcribe(self, samples, options, ticket, detection=None):
        self.lengths_s.append(len(samples) / self.rate_hz)
        words = " ".join(f"w{index}" for index in range(int(self.lengths_s[-1])))
        return Recognition(self.transcripts.pop(0) if self.transcripts else words)


@pytest.fixture
def served():
    limits = Limits(max_transcription_sessions=2)
    with closing(Resources(None)) as resources, serve(Listener(resources), limits) as served:
        yield served


def talk(seconds):
    return encode_pcm(resample(np.resize(speech(), seconds * 16_000), 16_000, 24_000), "pcm16")


async def talk_by_seconds(client, model, seconds):
    """Each is transcribed before the next is sent."""
    audio = talk(seconds) + bytes(4800)
    await client.append(audio[:4800])
    for second in range(seconds):
        count = len(model.lengths_s)
        await client.append(audio[4800 + 48_000 * second :][:48_000] + bytes(2400), 60_000)
        async with asyncio.timeout(20):
            while len(model.lengths_s) == count:  # noqa: ASYNC110 (another thread's)
                await asyncio.sleep(0.005)


def deltas_of(events):
    return [event["delta"] for event in of_type(events, DELTA)]


@pytest.mark.parametrize(
    ("sent", "new", "rest"),
    [
        ("", "a b", "a b"),
        ("I scream", "Ice cream, please", "please"),
        ("Send it to", "send it, two of them", "of them"),
        ("twenty five is", "25 is my age", "my age"),
        ("so we go", "Um, so we go home", "home"),
        ("a b c", "a", ""),
    ],
)
def test_a_new_transcript_only_adds_what_follows_the_words_sent(sent, new, rest):
    assert words_after(sent.split(), new.split()) == rest.split()


async def test_words_come_while_the_user_speaks_and_are_never_taken_back(served):
    model = served.service.model
    model.transcripts = ["I scream.", "I scream for.", "Ice cream for all of", "Ice cream for all!"]
    async with raw_client(served, "intent=transcription") as client:
        assert (await client.next("session.created"))["session"]["type"] == "transcription"
        await client.update(**MANUAL)
        await talk_by_seconds(client, model, 3)
        early = [await client.next(DELTA), await client.next(DELTA)]
        await client.send("input_audio_buffer.commit")
        completed = await client.next(COMPLETED)
    assert deltas_of(early) == ["I scream", " for"]
    assert completed["transcript"] == "".join(deltas_of(client.log)) == "I scream for all!"
    assert {event["item_id"] for event in early} == {completed["item_id"]}
    assert not model.opened and not of_type(client.log, "response.created")
    for event in client.log:
        GA_EVENT.validate_python(event, strict=True)


async def test_a_long_turn_is_transcribed_in_windows(served):
    model = served.service.model
    async with raw_client(served, "intent=transcription") as client:
        await client.update(**MANUAL)
        await talk_by_seconds(client, model, 45)
        await client.send("input_audio_buffer.commit")
        text = (await client.next(COMPLETED))["transcript"]
    assert max(model.lengths_s) <= 28 and 42 <= len(text.split()) <= 47
    assert text == "".join(deltas_of(client.log))


async def test_turns_sent_at_once_each_get_their_own_words_and_no_answer(served):
    turn = talk(3) + encode_pcm(silence(24_000), "pcm16")
    async with raw_client(served, "intent=transcription") as client:
        await client.append(4 * turn)
        done = [await client.next(COMPLETED) for _ in range(4)]
        await client.send("response.create")
        assert "no responses" in (await client.error())["message"]
    for each in done:
        own = [event for event in client.log if event.get("item_id") == each["item_id"]]
        assert each["transcript"] == "".join(deltas_of(own)) != ""


async def test_they_have_slots_of_their_own(served):
    query = "intent=transcription"
    async with sdk_client(served), raw_client(served, query) as a, raw_client(served, query) as b:
        await a.next("session.created"), await b.next("session.created")
        async with raw_client(served, query) as third:
            assert "transcription session" in (await third.error())["message"]


async def test_a_new_session_can_become_one_and_gives_back_the_language_model(served):
    model = served.service.model
    async with sdk_client(served) as client:
        assert (await client.update(**MANUAL))["type"] == "transcription"
        assert not model.open_conversations
        await client.append(talk(2) + bytes(4800), 200_000)
        await client.send("input_audio_buffer.commit")
        assert (await client.next(COMPLETED))["transcript"] == "w0 w1"
        await client.send("session.update", session={"type": "realtime"})
        assert (await client.error())["param"] == "session.type"
    wait_until(lambda: not served.service.session_count)
    async with sdk_client(served) as client:
        await client.send("input_audio_buffer.append", audio=base64.b64encode(talk(1)).decode())
        await client.send("session.update", session=MANUAL)
        assert (await client.error())["param"] == "session.type"


async def test_the_beta_dialect_and_a_client_secret_open_one_too(served):
    beta = {"additional_headers": {"OpenAI-Beta": "realtime=v1"}}
    async with raw_client(served, "intent=transcription", **beta) as client:
        await client.next("transcription_session.created")
        changes = {"input_audio_format": "g711_ulaw"}
        await client.send("transcription_session.update", session=changes)
        session = (await client.next("transcription_session.updated"))["session"]
        assert session["input_audio_format"] == "g711_ulaw"
    async with sdk_of(served) as sdk:
        secret = await sdk.realtime.client_secrets.create(session=MANUAL)
    async with sdk_client(served, api_key=secret.value) as client:
        assert client.log[0]["session"]["type"] == secret.session.type == "transcription"
