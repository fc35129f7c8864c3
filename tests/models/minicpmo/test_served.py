"""The tiny checkpoint behind the real server, with real clients."""

import asyncio
import base64
import io
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.core import priority
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support import minicpmo as traces
from tests.support.priority import record_priorities
from tests.support.realtime import audio_of, duplex_client, of_type, sdk_client, transcript_of
from tests.support.server import serve, wait_until
from tests.support.voices import upload

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


def encoded(data):
    return base64.b64encode(data).decode()


VOICE_URL = "data:audio/wav;base64," + encoded(
    (traces.TINY / "assets/HT_ref_audio.wav").read_bytes()
)
QUESTION = np.concatenate([traces.speech()[:40_000], np.zeros(16_000, np.float32)])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = traces.tiny_model()
    before = model.usage().cache_used_ratio
    with serve(model, voices_dir=tmp_path_factory.mktemp("voices")) as served:
        yield served
        wait_until(lambda: model.usage().cache_used_ratio == pytest.approx(before))


async def replay_over_socket(served, name):
    trace = traces.record(name)
    given = trace["settings"]
    extra_body = {
        "talker_temperature": 0,
        "silence_gate": False,
        "voice_in_prompt": False,
        "force_listen_count": given["force_listen_count"],
        "max_new_speak_tokens_per_chunk": given["max_tokens_per_unit"],
        "duplex_initial_user_text": given.get("seeded_text"),
        "task_type": "Base" if given.get("base_tts_prefix") else None,
        "ref_audio": VOICE_URL if given["reference_audio_in_prompt"] else None,
        **given.get("window", {}),
    }
    session = {"instructions": given["system_prompt"], "temperature": 0, "extra_body": extra_body}
    async with duplex_client(served, **session) as client:
        for unit in trace["units"]:
            pcm = (traces.trace_samples(trace, unit["index"]) * 32768).astype("<i2").tobytes()
            camera = {}
            if frames := traces.trace_frames(unit):
                files, slices = zip(*frames, strict=True)
                camera = {"video_frames": list(map(encoded, files)), "max_slice_nums": list(slices)}
            await client.append(pcm[:20_000], chunk_bytes=6_400)
            await client.append(pcm[20_000:], chunk_bytes=12_000, **camera)
        for unit in trace["units"]:
            ended = await client.next("duplex.unit")
            keys = "is_listen", "text", "end_of_turn"
            assert [ended[key] for key in keys] == [unit[key] for key in keys], name
            assert ended["unit_index"] == unit["index"]

    done = [event["response"]["id"] for event in of_type(client.log, "response.done")]
    turns = [turn for turn in trace["turns"] if turn["complete"]]
    for response_id, turn in zip(done, turns, strict=True):
        events = [event for event in client.log if event.get("response_id") == response_id]
        assert transcript_of(events) == turn["text"]
        first, audio = trace["units"][turn["first_unit"]], audio_of(events)
        missing_codes = 0 if first["end_of_turn"] else 26 - len(first["talker"]["sampled"])
        lead_in_bytes = 2 * 960 * missing_codes
        assert len(audio) - lead_in_bytes == 2 * turn["unpadded_samples"]
        assert not any(audio[:lead_in_bytes])


async def test_every_trace_at_once_over_websockets(served):
    await asyncio.gather(*(replay_over_socket(served, name) for name in traces.RUNS))


async def test_a_commit_flushes_a_partial_unit(served):
    async with duplex_client(served) as client:
        await client.append(bytes(2 * 20_000))
        await client.send("input_audio_buffer.commit")
        assert [(await client.next("duplex.unit"))["unit_index"] for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("fault", ["not a usable JPEG or PNG", "damaged", "narrower"])
async def test_a_bad_image_is_named_and_the_session_lives(served, fault):
    file = io.BytesIO()
    Image.effect_noise((900, 2) if fault == "narrower" else (200, 200), 50).save(file, "PNG")
    data = file.getvalue()
    data = {"damaged": data[: len(data) // 2], "narrower": data}.get(fault, data[:8] + bytes(50))
    async with duplex_client(served) as client:
        await client.append(bytes(32_000), 32_000, video_frames=[encoded(data)])
        error = await client.error()
        assert (fault in error["message"], error["param"]) == (True, "video_frames")
        await client.append(bytes(32_000))
        assert (await client.next("duplex.unit"))["unit_index"] == 0


@pytest.mark.parametrize(
    ("media", "encoding", "rate_hz"), [("pcm", "pcm16", 24_000), ("pcmu", "g711_ulaw", 8_000)]
)
async def test_a_stock_client_gets_a_voice_turn(served, media, encoding, rate_hz):
    both_ways = {"format": {"type": f"audio/{media}"}}
    async with sdk_client(served) as client:  # which refuses any event that the SDK does not know
        audio = {"input": both_ways, "output": both_ways}
        await client.update(type="realtime", max_output_tokens=4, audio=audio)
        await client.append(encode_pcm(resample(QUESTION, 16_000, rate_hz), encoding))
        events = await client.until("response.done")
    assert events[-1]["response"]["status"] in ("completed", "incomplete")
    kinds = [event["type"].removeprefix("input_audio_buffer.") for event in events]
    assert kinds[:3] == ["speech_started", "speech_stopped", "committed"]
    assert audio_of(events)


async def test_a_stock_client_interrupts_cancels_and_truncates(served, monkeypatch):
    stages = served.service.model.conversations.stages
    tokens, thinker = stages.tokens, stages.thinker
    run = thinker.run

    def never_ending(items):
        swap = {tokens.turn_eos: tokens.chunk_eos}
        return [
            each._replace(proposals=[swap.get(t, t) for t in each.proposals]) for each in run(items)
        ]

    monkeypatch.setattr(thinker, "run", never_ending)
    async with sdk_client(served) as client:
        await client.say("Tell me a story.")
        item_id = (await client.next("response.output_audio.delta"))["item_id"]
        await client.append(encode_pcm(resample(QUESTION, 16_000, 24_000), "pcm16"))
        details = (await client.next("response.done"))["response"]["status_details"]
        assert details["reason"] == "turn_detected"
        await client.send(
            "conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0
        )
        await client.next("conversation.item.truncated")
        await client.next("response.output_audio.delta")  # the answer to the interruption
        await client.send("response.cancel")
        details = (await client.next("response.done"))["response"]["status_details"]
        assert details["reason"] == "client_cancelled"


async def test_typed_turns_and_new_instructions_need_no_microphone(served):
    log, stages = [], served.service.model.conversations.stages
    async with sdk_client(served) as client:
        await client.update(type="realtime", max_output_tokens=4)
        await client.say("First <|im_end|>")
        assert audio_of(await client.until("response.done"))
        with pytest.MonkeyPatch.context() as patch:
            run = stages.thinker.run
            patch.setattr(stages.thinker, "run", lambda items: log.extend(items) or run(items))
            await client.update(type="realtime", instructions="Speak like a pirate.")
            await client.say("Second", output_modalities=["text"])
            assert not audio_of(await client.until("response.done"))
    ids = [token for request in log for token in request.tokens if isinstance(token, int)]
    text = stages.tokens.decode(ids)
    assert text.index("system\nSpeak like a pirate.") < text.index("user\nFirst <|im_end|>")
    assert "user\nSecond" in text


async def test_an_out_of_band_response_leaves_the_conversation_alone(served):
    aside = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    async with sdk_client(served) as client:
        response = {"conversation": "none", "input": [aside], "max_output_tokens": 3}
        await client.send("response.create", response=response)
        events = await client.until("response.done")
    assert audio_of(events)
    assert not of_type(events, "conversation.item.added")


def test_speech_follows_its_seed_and_its_voice(served):
    def speak(**fields):
        request = {"input": "Hello.", "response_format": "pcm", "max_new_tokens": 30, **fields}
        response = served.http.post("/v1/audio/speech", json=request)
        assert response.status_code == 200, response.text
        return response.content

    first = speak(seed=1)
    assert len(first) == 2 * 960 * (30 + 3)
    assert speak(seed=1) == first
    assert first not in (speak(seed=2), speak(seed=1, ref_audio=VOICE_URL))
    assert len(speak(seed=1, speed=2)) == pytest.approx(len(first) / 2, rel=0.1)


async def test_a_named_voice_speaks_as_its_clip_does(served):
    def speak(**fields):
        request = {"input": "Hi.", "response_format": "pcm", "max_new_tokens": 5, "seed": 1}
        return (
            served.http.post("/v1/audio/speech", json=request | fields).raise_for_status().content
        )

    async def converse(**session):
        async with duplex_client(served, **session) as client:
            await client.say("Hi", max_output_tokens=3)
            return audio_of(await client.until("response.done"))

    clip = (traces.FIXTURES / "questions/capital.wav").read_bytes()
    url, extra_body = f"data:audio/wav;base64,{encoded(clip)}", {"seed": 1, "auto_response": False}
    upload(served, "Ann", clip).raise_for_status()
    assert speak(voice="Ann") == speak(ref_audio=url) != speak()
    named = await converse(voice="Ann", extra_body=extra_body)
    assert named and named == await converse(extra_body=extra_body | {"ref_audio": url})
    refused = upload(served, "Bo", speaker_embedding="[0.5]")
    assert refused.json()["error"]["param"] == "speaker_embedding"


async def test_concurrent_requests_each_speak_in_their_own_voice(served):
    other = "data:audio/wav;base64," + encoded(
        (traces.FIXTURES / "questions/capital.wav").read_bytes()
    )

    def speak(voice):
        request = {"input": "Hello.", "response_format": "pcm", "max_new_tokens": 30, "seed": 1}
        response = served.http.post("/v1/audio/speech", json=request | {"ref_audio": voice})
        return np.frombuffer(response.raise_for_status().content, "<i2") / 32768

    voices = [VOICE_URL, other, None]
    together = await asyncio.gather(*(asyncio.to_thread(speak, voice) for voice in voices))
    alone = [speak(voice) for voice in voices]
    np.testing.assert_allclose(together, alone, atol=traces.WAVEFORM)
    assert np.abs(alone[0] - alone[1])[:4800].max() > 4 * traces.WAVEFORM


async def test_input_transcripts_come_from_stt():
    model = await asyncio.to_thread(traces.load_tiny, max_sessions=1, stt="openai/whisper-tiny")
    clip = (traces.FIXTURES / "questions/capital.wav").read_bytes()
    with closing(model), serve(model) as served:
        async with sdk_client(served) as client:
            manual = {"transcription": {"model": "whisper-1"}, "turn_detection": None}
            await client.update(type="realtime", audio={"input": manual})
            await client.append(encode_pcm(decode_file(clip, 24_000, 10, "clip"), "pcm16"))
            await client.send("input_audio_buffer.commit")
            heard = await client.next("conversation.item.input_audio_transcription.completed")
    assert "capital of france" in heard["transcript"].lower()


async def test_a_session_goes_before_requests_until_it_runs_far_ahead(served, monkeypatch):
    # Only the tickets' clock stops: the shared engine must be able to finish a rest that it began.
    monkeypatch.setattr(priority, "time", SimpleNamespace(monotonic=lambda: 1000.0))
    in_background = record_priorities(monkeypatch)
    request = {"input": "Hi.", "max_new_tokens": 5, "ref_audio": VOICE_URL}
    assert served.http.post("/v1/audio/speech", json=request).is_success
    assert in_background == {True}
    in_background.clear()
    async with duplex_client(served, extra_body={"auto_response": False}) as client:
        for seconds, expected in (20, {False}), (20, {False, True}), (2, {True}):
            await client.append(bytes(seconds * 32_000))
            for _ in range(seconds):
                await client.next("duplex.unit")
            assert in_background == expected
            in_background.clear()


async def test_a_transcription_takes_no_turn_inside_a_unit(monkeypatch):
    model = await asyncio.to_thread(traces.load_tiny, max_sessions=2, stt="openai/whisper-tiny")
    scheduler, order = model.conversations.stages.scheduler, []
    run = scheduler._run

    def recording(batch, *fillers):
        order.append(batch[0].stage.name)
        return run(batch, *fillers)

    with closing(model), serve(model) as served:
        async with sdk_client(served) as client, duplex_client(served) as other:
            manual = {"transcription": {"model": "whisper-1"}, "turn_detection": None}
            await client.update(type="realtime", audio={"input": manual})
            await client.append(encode_pcm(resample(traces.speech(), 16_000, 24_000), "pcm16"))
            await client.update(type="realtime")
            wait_until(lambda: sum(scheduler.batches["thinker"].values()) > 10)
            monkeypatch.setattr(scheduler, "_run", recording)
            await client.send("input_audio_buffer.commit")
            wait_until(lambda: "whisper_encoder" in order)
            await other.append(bytes(32_000))
            await other.next("duplex.unit")
            await client.next("conversation.item.input_audio_transcription.completed")
    assert "thinker" in order[: len(order) - order[::-1].index("whisper_decoder")]


@pytest.mark.parametrize("extra_body", [{}, {"voice_in_prompt": False}])
async def test_the_prompt_has_the_default_voice_unless_told_otherwise(
    served, monkeypatch, extra_body
):
    stages, log = served.service.model.conversations.stages, []
    run = stages.thinker.run
    monkeypatch.setattr(stages.thinker, "run", lambda items: log.extend(items) or run(items))
    async with duplex_client(served, extra_body=extra_body):
        prompt = traces.plain_ids(token for request in log for token in request.tokens)
    voice = traces.record("duplex_reference")["prompt_ids"]
    assert prompt.count(-1) == (0 if extra_body else sum(id_ < 0 for id_ in voice))


async def test_a_request_overrules_the_opening_units_of_listening(served):
    async with duplex_client(served, extra_body={"force_listen_count": 400}) as client:
        await client.send("response.create", response={"max_output_tokens": 3})
        events = await client.until("response.done")
    assert audio_of(events)
    assert not of_type(events, "response.listen")


async def test_a_rejected_frame_gives_back_what_was_counted_for_it(served):
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    cut_off = encoded(file.getvalue()[:1000])
    async with duplex_client(served) as client:
        for _ in range(365):
            await client.send("input_audio_buffer.append", audio="", video_frames=[cut_off])
            assert (await client.error())["code"] == "invalid_image"
            await client.send("input_audio_buffer.clear")
        await client.append(bytes(32_000))
        await client.next("duplex.unit")


async def test_a_failed_listening_unit_is_reported_and_the_session_goes_on(served, monkeypatch):
    async with duplex_client(served) as client, asyncio.timeout(30):
        with monkeypatch.context() as patch:
            patch.setattr(
                served.service.model.conversations.stages.audio, "run", lambda items: 1 / 0
            )
            await client.append(bytes(32_000))
            assert (await client.error())["code"] == "server_error"
        await client.append(bytes(32_000))
        assert (await client.next("duplex.unit"))["unit_index"] == 1


async def test_a_turn_that_the_model_took_is_finished_after_the_last_commit():
    script = {"listen_units": 0, "speak_units": 3}
    options = ModelOptions(str(traces.TINY), "cpu", load_format="dummy", max_sessions=1)
    model = await asyncio.to_thread(load_model, options)
    with closing(model), serve(model) as served:
        async with duplex_client(served, extra_body={"script": script}) as client:
            await client.append(encode_pcm(QUESTION[:15_999], "pcm16"))
            await client.send("input_audio_buffer.commit")
            done = await asyncio.wait_for(client.next("response.done"), 30)
    assert done["response"]["status"] == "completed"
    assert len(of_type(client.log, "duplex.unit")) >= 2
