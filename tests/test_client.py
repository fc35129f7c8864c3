import pytest

from omni_duplex.client import Realtime, ServerError, SpeechStream
from tests.bench.unit_model import UnitModel
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

HALF_A_SECOND_BYTES = 24_000


@pytest.fixture
def served():
    with serve(UnitModel(max_sessions=1), api_key="key") as served:
        yield served


@pytest.mark.parametrize("suffix", ["", "/", "/v1"])
async def test_a_typed_question_is_answered(served, suffix):
    session = {"instructions": "Be brief."}
    async with Realtime.connect(served.url + suffix, session, api_key="key") as realtime:
        assert realtime.session["instructions"] == "Be brief."
        await realtime.ask("Good day")
        events = [event async for event in realtime.until("response.done")]
    assert "".join(event.text for event in events) == "Good day "
    assert len(b"".join(event.audio for event in events)) == HALF_A_SECOND_BYTES


async def test_an_error_is_raised_and_the_session_lives_on(served):
    async with Realtime.connect(served.ws_url, duplex=True, api_key="key") as realtime:
        await realtime.send("input_audio_buffer.commit")
        with pytest.raises(ServerError) as raised:
            await anext(realtime.until("input_audio_buffer.committed"))
        assert raised.value.code == "input_audio_buffer_commit_empty"
        await realtime.append_audio(bytes(3200))
        await realtime.send("input_audio_buffer.commit")
        assert (await realtime.receive()).type == "input_audio_buffer.committed"
    assert served.metric("omni_duplex_sessions_active") == 0


@pytest.mark.parametrize("duplex", [False, True])
@pytest.mark.parametrize(("key", "code"), [("key", "resource_exhausted"), ("x", "invalid_api_key")])
async def test_a_refusal_keeps_its_code(served, duplex, key, code):
    async with Realtime.connect(served.url, api_key="key"):
        with pytest.raises(ServerError) as raised:
            async with Realtime.connect(served.url, duplex=duplex, api_key=key):
                pass
    assert raised.value.code == code


async def test_speech_begins_before_the_text_ends(served):
    config = {"response_format": "pcm", "split_granularity": "sentence"}
    async with SpeechStream.connect(served.url, api_key="key", **config) as stream:
        await stream.add_text("One moment. And")
        first = [event async for event in stream.until("audio.done")]
        await stream.finish()
        rest = [event async for event in stream.until("session.done")]
    assert first[0].data["sentence_text"] == "One moment."
    assert len(b"".join(event.audio for event in first)) == HALF_A_SECOND_BYTES
    assert rest[-1].data["total_sentences"] == 2


async def test_a_bad_speech_configuration_is_raised(served):
    async with SpeechStream.connect(served.url, api_key="key", voice="nobody") as stream:
        with pytest.raises(ServerError, match="nobody"):
            await anext(stream.until("session.done"))
