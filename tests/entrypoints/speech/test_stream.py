"""The speech-stream socket."""

import base64
import gc
import io
import json
import random
import subprocess
import sys
import time
import wave
from pathlib import Path

import httpx
import pytest

from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.speech.stream import _Stream
from tests.support.server import serve, wait_until
from tests.support.speech_stream import BAD_FRAMES, dial, kinds, of, padded, stream

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

PCM_PIECES = {"response_format": "pcm", "stream_audio": True}
ACTIVE = "omni_duplex_speech_streams_active"
REFUSALS = "omni_duplex_refusals_total"


def test_by_default_each_flush_is_one_request_and_one_whole_file(probed, probe):
    with stream(probed) as client:
        for index in range(2):
            client.say("One. ", "Two, three. ")
            start, audio, done, end = client.until("session.done")
            indexes = {"utterance_index": index, "sentence_index": 0}
            text = {"sentence_text": "One. Two, three.", "format": "wav"}
            assert start == {"type": "audio.start", **indexes, **text}
            with wave.open(io.BytesIO(audio["data"])) as file:
                assert file.getnframes() == 3 * 2400
            assert (done["total_bytes"], done["error"]) == (len(audio["data"]), False)
            assert end == {"type": "session.done", "utterance_index": index, "total_sentences": 1}
    assert len(probe.requests) == 2


@pytest.mark.parametrize(("granularity", "unit_count"), [("sentence", 2), ("clause", 3)])
def test_audio_starts_before_the_text_ends_and_the_seed_reaches_every_unit(
    probed, probe, granularity, unit_count
):
    with stream(probed, split_granularity=granularity, seed=2**63 - 1, speaker="bright") as client:
        client.send("input.text", text="One moment. ")
        assert of(client.until("audio.done"), "audio.start", "sentence_text") == ["One moment."]
        client.say("Yes, it is", ". 🎉")
        rest = client.until("session.done")
    assert of(rest, "audio.done", "sentence_index") == list(range(1, unit_count))
    chosen = [(request.sampling.seed, request.voice.name) for request in probe.requests]
    assert chosen == [(2**63 - 1, "bright")] * unit_count


def test_configuration_is_refused_only_while_an_utterance_is_open(probed):
    with stream(probed, split_granularity="sentence") as client:
        client.send("input.text", text="")
        client.send("session.config", split_granularity="sentence", response_format="flac")
        client.send("input.text", text="Done. ")
        assert client.until("audio.done")[0]["format"] == "flac"
        client.send("session.config", response_format="mp3")  # the buffer is empty by now
        assert "while an utterance is in progress" in client.until("error")[0]["message"]
        client.say("More.")
        client.send("session.config", response_format="pcm")  # while "More." is still unspoken
        client.say("One. Two.")
        messages = client.until("session.done") + client.until("session.done")
    assert of(messages, "audio.start", "format") == ["flac", "pcm"]


@pytest.mark.parametrize("texts", [[], [" \n"], ["... ", "🎉"], ["." * 2000]], ids=len)
def test_nothing_to_speak_gives_no_unit(probed, texts):
    with stream(probed, split_granularity="sentence") as client:
        client.say(*texts)
        assert client.until("session.done")[0]["total_sentences"] == 0


def test_streamed_pieces_join_into_what_http_gives(piper):
    text = "Hello there, my friend."
    with stream(piper, seed=4, **PCM_PIECES) as client:
        client.say(text)
        messages = client.until("session.done")
    pieces = of(messages, "binary", "data")
    body = {"input": text, "seed": 4, "response_format": "pcm"}
    assert len(pieces) > 2
    assert messages[0]["sample_rate"] == 24_000
    assert b"".join(pieces) == httpx.post(f"{piper.url}/v1/audio/speech", json=body).content


def test_word_timestamps_come_on_a_last_empty_chunk_or_are_null(piper, probed):
    for served, words in [(piper, ["Good", "morning."]), (probed, None)]:
        with stream(served, word_timestamps=True, **PCM_PIECES) as client:
            client.say("Good morning.")
            _, *chunks, last, done, _ = client.until("session.done")
        audio = b"".join(base64.b64decode(chunk["audio_b64"]) for chunk in chunks)
        assert [chunk["chunk_id"] for chunk in [*chunks, last]] == list(range(len(chunks) + 1))
        assert (last["audio_b64"], done["total_bytes"]) == ("", len(audio))
        assert last["chunk_end_ms"] == round(len(audio) / 48)
        assert (last["timestamps"] and [each["word"] for each in last["timestamps"]]) == words


def test_a_script_that_the_voice_lacks_fails_its_unit_alone(piper):
    with stream(piper, split_granularity="sentence") as client:
        client.say("Yes. 你好。No.")
        messages = client.until("session.done")
    assert of(messages, "audio.done", "error") == [False, True, False]
    assert kinds(messages[3:6]) == ["audio.start", "error", "audio.done"]
    assert "cannot speak the Han script" in messages[4]["message"]


def test_faults_of_the_model_end_one_unit_each(probed):
    with stream(probed, split_granularity="sentence", **PCM_PIECES) as client:
        client.say("I crash. I ramble. Full. Fine.")
        messages = client.until("session.done")
    assert of(messages, "audio.done", "finish_reason") == ["error", "length", "error", "stop"]
    crashed, full = (message for message in messages if message["type"] == "error")
    assert (crashed["partial_audio"], crashed["action"]) == (True, "discard")
    assert full["code"] == "resource_exhausted"


def test_cancel_ends_every_unfinished_utterance_and_keeps_the_socket(probed, probe):
    with stream(probed, split_granularity="sentence", **PCM_PIECES) as client:
        client.send("input.cancel")  # nothing to cancel, so no answer
        client.say("Hang. Never said.")
        client.send("input.text", text="Nor this. ")
        client.until("binary")
        client.send("input.cancel")
        client.say("Again.")
        done, first, second = client.until("session.done") + client.until("session.done")
        assert (done["finish_reason"], done["error"]) == ("cancelled", False)
        assert (first["total_sentences"], second["total_sentences"]) == (1, 0)
        assert client.until("session.done")[0]["utterance_index"] == 2
    assert [request.text.text for request in probe.requests] == ["Hang.", "Again."]
    assert probe.running == 0


def test_close_waits_for_flushed_utterances_however_many(probed):
    with stream(probed) as client:
        for _ in range(50):
            client.say("Goodbye.")
        client.send("session.close")
        assert all("binary" in kinds(client.until("session.done")) for _ in range(50))
        assert client.close_code() == 1000


@pytest.mark.parametrize("count", [60, 500])
@pytest.mark.parametrize("closes", [False, True])
def test_cancel_overtakes_any_number_of_queued_utterances(probed, probe, count, closes):
    with stream(probed, split_granularity="sentence") as client:
        client.say("Stuck.")
        client.until("audio.start")
        for _ in range(count - 1):
            client.say("Never said. ", "Nor this.")
        client.send("session.config", response_format="flac")
        client.send("input.text", text="Left open.")
        if closes:
            client.send("session.close")
        client.send("input.cancel")
        wait_until(lambda: probe.running == 0, timeout_s=10)
        ends = [client.until("session.done")[-1] for _ in range(count + 1)]
        assert of(ends, "session.done", "utterance_index") == list(range(count + 1))
        assert all(of(ends, "session.done", "cancelled"))
        assert len(probe.requests) == 1
        if closes:
            assert client.close_code() == 1000
        else:
            client.say("Again.")
            assert client.until("audio.done")[0]["format"] == "flac"


def test_text_after_a_cancel_that_waits_its_turn_is_spoken(probed, probe):
    with stream(probed) as client:
        for _ in range(2):
            for _ in range(40):
                client.say("Stuck.")
            client.send("input.cancel")
        client.say("Kept.")
        wait_until(lambda: probe.requests and probe.requests[-1].text.text == "Kept.", 10)
        ends = [client.until("session.done")[-1] for _ in range(81)]
    assert [end.get("cancelled") for end in ends] == [True] * 80 + [None]


def test_500_long_utterances_sent_at_once_are_all_spoken(probed, ref_audio):
    texts = [f"{index}{'a' * 1000}" for index in range(500)]  # twice the cap on held text
    with stream(probed) as client:
        for index, text in enumerate(texts):
            if index < 100:
                client.send("session.config", ref_audio=ref_audio)
            client.say(text)
        messages = [each for _ in texts for each in client.until("session.done")]
    assert "error" not in kinds(messages)
    assert of(messages, "audio.start", "sentence_text") == texts


def test_a_full_queue_refuses_each_message_by_name_and_still_takes_a_cancel(probed, probe):
    with stream(probed) as client:
        for _ in range(32):
            client.say("Stuck.")
        for _ in range(200):
            client.say("a" * 100_000)
        client.send("input.cancel")
        client.send("session.close")
        wait_until(lambda: probed.metric(REFUSALS, code="input_queue_full") and not probe.running)
        messages = [json.loads(frame) for frame in client.socket]
    refused = of(messages, "error", "code")
    assert set(refused) == {"input_queue_full"}
    assert len(of(messages, "session.done", "cancelled")) + len(refused) / 2 == 232
    assert len(probe.requests) == 1


def test_megabytes_of_tiny_values_are_refused_unparsed(probed):
    with stream(probed) as client:
        client.send("session.config", unknown=[[]] * 1_000_000)
        client.say("," * 120_000, "Commas are text.")
        messages = client.until("session.done")
    assert of(messages, "error", "code") == ["message_too_large"]
    assert "100000 JSON values" in messages[0]["message"]
    body = b'{"input": "Hello.", "unknown": [' + b"0," * 13_000_000 + b"0]}"
    refusal = probed.http.post("/v1/audio/speech", content=body)
    assert refusal.status_code == 413
    assert "100000 JSON values" in refusal.json()["error"]["message"]


def test_a_bad_frame_keeps_the_socket_and_its_configuration(probed):
    with stream(probed, response_format="flac") as client:
        for frame, code in BAD_FRAMES.items():
            client.socket.send(frame)
            assert of(client.until("error"), "error", "code") == [code]
        client.socket.send(padded(128 * 1024))
        client.say("half an emoji \ud83c")
        messages = client.until("session.done")
    assert kinds(messages) == ["audio.start", "binary", "audio.done", "session.done"]
    assert messages[0]["format"] == "flac"


def test_a_bad_first_frame_closes_the_socket(probed):
    for frame, code in BAD_FRAMES.items():
        with dial(probed) as client:
            client.socket.send(frame)
            assert client.until("error")[0]["code"] == code
            assert client.close_code() == (1009 if code == "message_too_large" else 1008)


def test_concurrent_streams_keep_their_own_reference(probed, probe, ref_audio):
    with stream(probed, ref_audio=ref_audio) as cloned, stream(probed) as plain:
        for client, text in [(cloned, "Cloned."), (plain, "Plain.")]:
            client.say(text)
        for client in (cloned, plain):
            client.until("session.done")
    clones = {request.text.text: bool(request.voice.reference) for request in probe.requests}
    assert clones == {"Cloned.": True, "Plain.": False}


def test_held_text_has_a_cap_and_nothing_held_is_lost(probe):
    with serve(probe, Limits(max_speech_text_characters=1000)) as served:
        with stream(served) as client:
            client.say("a" * 600, "b" * 600, "c" * 400)
            error, start, *_ = client.until("session.done")
            assert error["code"] == "text_buffer_full"
            assert start["sentence_text"] == "a" * 600 + "c" * 400
        with stream(served, split_granularity="sentence") as client:
            for _ in range(10):  # spoken text no longer counts
                client.send("input.text", text="a" * 400 + ". ")
                assert "error" not in kinds(client.until("audio.done"))


def test_silent_clients_time_out_but_not_while_they_wait_for_audio(probe):
    limits = Limits(configure_timeout_s=0.5, speech_idle_timeout_s=0.5)
    with serve(probe, limits) as served, stream(served) as waiting:
        waiting.say("Stuck.")
        with dial(served) as mute, stream(served) as idle:
            assert mute.until("error")[0]["code"] == "configure_timeout"
            assert idle.until("error")[0]["code"] == "idle_timeout"
            assert (mute.close_code(), idle.close_code()) == (1008, 1000)
        waiting.send("input.cancel")
        assert kinds(waiting.until("session.done")) == ["audio.start", "audio.done", "session.done"]


def test_a_slow_reader_pauses_synthesis_and_a_stopped_one_is_dropped(probe):
    probe.is_endless = True
    with (
        serve(probe, Limits(send_timeout_s=0.5, max_output_buffer_bytes=100_000)) as served,
        stream(served, **PCM_PIECES) as client,
    ):
        client.say("For ever.")
        wait_until(lambda: probe.requests and served.metric(ACTIVE) == 0)
        assert probe.running == 0
        assert probe.chunk_count * 4800 < 32 * 1024 * 1024  # the kernel's buffers hold the most


def test_the_next_unit_is_made_while_this_one_waits_to_be_sent(probe):
    limits = Limits(max_output_buffer_bytes=2**30)
    with serve(probe, limits) as served, stream(served, split_granularity="sentence") as client:
        client.send("input.text", text=("a " * 240 + "end. ") * 32)  # 37 MB, and nobody reads
        wait_until(lambda: len(probe.requests) == 32)


def test_streams_past_the_limit_are_refused(probe):
    with serve(probe, Limits(max_speech_streams=1)) as served, stream(served) as admitted:
        wait_until(lambda: served.metric(ACTIVE) == 1)
        with dial(served) as late:
            assert late.until("error")[0]["code"] == "resource_exhausted"
            assert late.close_code() == 1013
        admitted.say("Fine.")
        assert "binary" in kinds(admitted.until("session.done"))


def test_dropped_connections_leave_nothing_behind(probed, probe, caplog, request):
    def streams_in_memory():
        return sum(type(each) is _Stream for each in gc.get_objects())

    chance, baseline = random.Random(0), probed.task_count()
    gc.collect()
    request.addfinalizer(gc.enable)
    gc.disable()  # they hold unsent audio, which must not wait for the collector
    for _ in range(100):
        with stream(probed, split_granularity="sentence", **PCM_PIECES) as client:
            client.send("input.text", text=chance.choice(["Stuck. ", "I hang. ", "Go on. " * 99]))
            time.sleep(chance.random() * 0.005)
            if chance.random() < 0.5:
                client.socket.socket.shutdown(2)
    wait_until(lambda: probe.running == 0 and probed.task_count() == baseline)
    assert probed.metric(ACTIVE) == 0
    wait_until(lambda: not streams_in_memory())
    assert not [each for each in caplog.records if each.name.startswith(("uvicorn", "asyncio"))]


def test_shutdown_ends_each_utterance_and_says_why(probe):
    with (
        serve(probe, Limits(drain_timeout_s=0.3)) as served,
        stream(served, **PCM_PIECES) as busy,
    ):
        busy.say("Hang.")
        busy.until("binary")
        served.server.should_exit = True
        messages = busy.until("error")
        assert kinds(messages) == ["audio.done", "session.done", "error"]
        assert (messages[-1]["code"], busy.close_code()) == ("server_shutdown", 1001)


def test_the_example_saves_speech(piper, tmp_path):
    example = Path(__file__).parents[3] / "examples" / "stream_text.py"
    command = [sys.executable, example, "--url", piper.ws_url, "-o", tmp_path / "out.wav"]
    text = "\ufeffHello there.\r\nIt’s me.".encode()
    printed = subprocess.run(command, input=text, capture_output=True, check=True).stderr
    assert printed.decode().splitlines() == ["Hello there.", "It’s me."]
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert 1 < file.getnframes() / file.getframerate() < 4
