"""What one client sends holds up nobody else, and its session can always end."""

import asyncio
import base64
import io
import threading

import numpy as np
import pytest
from PIL import Image

from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.audio.resample import Resampler, resample
from omni_duplex.core.model import Capabilities
from tests.support.misbehaviour import resumed
from tests.support.realtime import duplex_client, raw_client
from tests.support.scripted import tone
from tests.support.server import wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.timeout(60)]


async def test_a_resume_in_the_middle_of_an_append_loses_none_of_it(scripted, model, monkeypatch):
    """The resampler is not thread-safe: two users at once are a segmentation fault."""
    process, is_inside, may_go_on = Resampler.process, threading.Event(), threading.Event()

    def held_up(resampler, samples, last=False):
        if len(samples) > 48_000:
            is_inside.set()
            may_go_on.wait(20)
        return process(resampler, samples, last)

    audio = encode_pcm(tone(4, 48_000), "pcm16")
    expected = resample(decode_pcm(audio, "pcm16"), 48_000, 16_000)
    monkeypatch.setattr(Resampler, "process", held_up)
    async with duplex_client(scripted, sample_rate_hz=48_000, auto_response=False) as first:
        await first.append(audio[:288_000], chunk_bytes=288_000)
        await asyncio.to_thread(is_inside.wait, 20)
        asyncio.get_running_loop().call_later(0.3, may_go_on.set)
        async with resumed(scripted, first) as second:
            await second.append(audio[288_000:])
            await second.send("input_audio_buffer.commit")
            await second.next("input_audio_buffer.committed")
            await second.send("session.close")
    np.testing.assert_allclose(model.opened[0].samples, expected, atol=1e-4)


async def test_references_cannot_multiply_an_item(scripted, model):
    async with raw_client(scripted) as client:
        await client.add_text("word " * 51_000, id="long")
        references = [{"type": "item_reference", "id": "long"}] * 1024
        await client.send("response.create", response={"conversation": "none", "input": references})
        error = await client.error()
    assert (error["code"], error["param"]) == ("context_length_exceeded", "response.input")
    assert not model.opened[0].requests


def jpeg(**options):
    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("frame", "fault"),
    [
        (jpeg()[:2] + b"\xff\xfe\x00\x02" * 1_000_000 + jpeg()[2:], "segments"),
        (jpeg()[:2] + b"\xff" * 1_000_000 + jpeg()[2:], "segments"),
        (jpeg()[:-2] + jpeg()[jpeg().index(b"\xff\xda") : -2] * 1000 + b"\xff\xd9", "scans"),
    ],
    ids=["comments", "padding", "scans"],
)
async def test_an_image_that_is_mostly_work_is_refused_by_name(scripted, model, frame, fault):
    model.capabilities = Capabilities(sees_frames=True)
    ordinary = jpeg(progressive=True, icc_profile=bytes(600_000), comment=b"A camera")
    async with duplex_client(scripted) as client:
        for each in ordinary, frame:
            await client.append(bytes(2), video_frames=[base64.b64encode(each).decode()])
        assert fault in (await client.error())["message"]
    assert [heard.frames for heard in model.opened[0].heard] == [(ordinary,)]


async def test_a_cancel_is_read_behind_any_amount_of_the_models_output(scripted, model):
    model.is_endless = True
    wide = {"output": {"format": "pcm_f32le", "sample_rate_hz": 192_000}}  # 5 MB an output
    cancelled = scripted.metric("omni_duplex_responses_total", status="cancelled")
    async with raw_client(scripted, "duplex=1&autostart=0", max_queue=1) as client:
        await client.update(audio=wide)
        await client.say("Go on for ever")
        await client.next("response.output_audio.delta")
        await asyncio.sleep(1)
        await client.send("session.heartbeat")
        await client.send("response.cancel")
        wait_until(
            lambda: scripted.metric("omni_duplex_responses_total", status="cancelled") > cancelled
        )
        await client.send("session.close")
        await client.next("session.closed")


@pytest.mark.parametrize("interruption", ["barge-in", "truncation"])
async def test_leaving_after_an_interruption_beside_an_out_of_band_response(
    scripted, model, interruption
):
    model.may_finish.clear()
    async with raw_client(scripted) as client:
        await client.send("response.create", response={"conversation": "none"})
        await client.say("Hello")
        await client.next("conversation.item.added")
        item_id = (await client.next("conversation.item.added"))["item"]["id"]
        if interruption == "barge-in":
            await client.append(encode_pcm(tone(0.3, 24_000), "pcm16"))
        else:
            await client.send("conversation.item.truncate", item_id=item_id, audio_end_ms=0)
        await client.next("response.done")
    wait_until(lambda: model.open_conversations == 0)


async def test_a_sessions_settings_are_bounded_in_all(scripted):
    tools = [{"name": f"f{n}", "description": "word " * 50_000} for n in range(9)]
    async with raw_client(scripted) as client:
        await client.send("session.update", session={"tools": tools})
        assert (await client.error())["param"] == "session"
