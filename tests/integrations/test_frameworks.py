"""The examples, run with the real frameworks against both models. `make test-frameworks`."""

import json
import os
import re
import subprocess
import wave
from contextlib import ExitStack
from pathlib import Path

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.entrypoints import server
from omni_duplex.entrypoints.app import create_app
from tests.support.cascade import scripted_cascade, shared_cascade, speech
from tests.support.live import HEARD, LiveSchema, loud_s, sound_of, watch_playout, words_of
from tests.support.minicpmo import answer_every_utterance, tiny_model
from tests.support.realtime import audio_of, of_type, transcript_of
from tests.support.server import serve, wait_until
from tests.support.upstream import call, delta, words

PYTHON = os.environ.get("OMNI_DUPLEX_FRAMEWORKS_PYTHON")
pytestmark = [
    pytest.mark.full_model,
    pytest.mark.cpu,
    pytest.mark.skipif(not PYTHON, reason="needs the frameworks: make test-frameworks"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "key-of-this-test"
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
QUESTIONS = ("Please tell me a long story about a dragon.", "What is the capital of France?")
LONG_TEXT = "This sentence goes on and on, " * 6 + "until it is interrupted."


@pytest.fixture(scope="module", params=["cascade", "minicpmo"])
def served(request):
    """With `events`: all that crossed its sockets, in either direction, and `sent`: its own."""
    events, sent = [], []

    def create_tapped_app(*arguments):
        app = create_app(*arguments)

        def note(message):
            if message.get("text"):
                events.append(json.loads(message["text"]))
                sent.extend(events[-1:] if message["type"] == "websocket.send" else [])
            if message["type"] == "http.request" and request.param == "minicpmo":
                # Random weights never end their speech, and Pipecat has no setting to bound it.
                message["body"] = message["body"].replace(b"{", b'{"max_new_tokens": 75, ', 1)
            return message

        async def tapped(scope, receive, send):
            async def receive_noted():
                return note(await receive())

            await app(scope, receive_noted, lambda message: send(note(message)))

        return tapped

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if request.param == "scripted":
            model, upstream = stack.enter_context(scripted_cascade())
        else:
            model, upstream = shared_cascade() if request.param == "cascade" else tiny_model(), None
        patch.setattr(server, "create_app", create_tapped_app)
        with serve(model, api_key=KEY) as served:
            served.events, served.sent, served.upstream = events, sent, upstream
            served.has_real_weights = request.param != "minicpmo"
            yield served


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("question") / "clip.wav" for _ in QUESTIONS]
    for path, text in zip(paths, QUESTIONS, strict=True):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, OUTPUT_RATE_HZ, 0, "NONE", ""))
            file.writeframes(encode_pcm(speech(text, OUTPUT_RATE_HZ), "pcm16"))
    return paths


@pytest.fixture
def run(questions, served, tmp_path):
    """Run a script to its end, with no error on either side. Returns what it printed and heard."""

    def run(script, *arguments):
        served.events.clear()
        served.sent.clear()
        heard = tmp_path / "heard.wav"
        options = ["--url", f"{served.ws_url}/v1", "--api-key", KEY, "--quiet-s", "6", "-o", heard]
        done = subprocess.run(
            [PYTHON, script, *arguments, *options],
            env=NO_TELEMETRY | {"PYTHONPATH": str(EXAMPLES)},  # and no key or proxy of the user's
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(done.stdout, done.stderr)
        print(*(e["type"] for e in served.events if not e["type"].endswith(("append", "delta"))))
        assert of_type(served.events, "error") == []
        assert done.returncode == 0
        assert not re.search(r"ERROR|Traceback", done.stderr)
        wait_until(lambda: not served.metric("omni_duplex_sessions_active"))
        with wave.open(str(heard)) as file:
            return done.stdout, heard, file.getnframes() / OUTPUT_RATE_HZ

    return run


def responses(events):
    """Each response as it ended, with its own events."""
    ended = [event["response"] for event in of_type(events, "response.done")]
    assert len(ended) == len(of_type(events, "response.created"))
    return [(each, [e for e in events if e.get("response_id") == each["id"]]) for each in ended]


def seconds_of(events):
    return len(audio_of(events)) / 2 / OUTPUT_RATE_HZ


def words_in(served, path):
    reply = served.http.post(
        "/v1/audio/transcriptions",
        files={"file": path.read_bytes()},
        data={"model": "whisper-1"},
        headers={"Authorization": f"Bearer {KEY}"},
    )
    return reply.raise_for_status().json()["text"].lower()


@pytest.mark.parametrize("example", ["pipecat_agent", "livekit_agent", "openai_agent"])
def test_an_agent_is_interrupted_and_then_finishes_a_spoken_turn(run, served, questions, example):
    printed, _, heard_s = run(EXAMPLES / f"{example}.py", *questions, "--max-tokens", "30")

    (first, first_events), (last, last_events) = responses(served.events)
    cut = of_type(served.events, "conversation.item.truncated")[0]
    assert cut["item_id"] == first["output"][0]["id"]
    assert 0 < cut["audio_end_ms"] <= 1000 * seconds_of(first_events) + 1
    reason = (last["status_details"] or {}).get("reason")
    assert (last["status"], reason) in [("completed", None), ("incomplete", "max_output_tokens")]
    assert heard_s > seconds_of(last_events) > 0.2
    assert "".join(transcript_of(last_events).split()) in "".join(printed.split())
    if served.has_real_weights and example != "pipecat_agent":  # which asks for no transcripts
        assert re.search("user: .*dragon.*user: .*France", printed, re.DOTALL)


def check_live_events(served):
    for event in served.sent:
        LiveSchema.validate_python(event, strict=True)
    assert served.sent[-1]["type"] == "session.closed"


@pytest.mark.parametrize("example", ["pipecat_agent", "livekit_agent"])
def test_the_same_over_live(run, served, questions, example, monkeypatch):
    if not served.has_real_weights:
        answer_every_utterance(monkeypatch, served.service.model, units=3)
    endings = watch_playout(monkeypatch)
    printed, *_ = run(EXAMPLES / f"{example}.py", *questions, "--live", "--max-tokens", "40")

    check_live_events(served)
    assert endings == ["cut", "whole"]
    assert loud_s(sound_of(served.sent)) > 0.5
    assert words_of(served.sent).split()[-1] in printed
    if served.has_real_weights:
        assert re.search("dragon.*France", words_of(served.sent, HEARD))


@pytest.mark.parametrize("served", ["scripted"], indirect=True)
@pytest.mark.parametrize("example", ["pipecat_agent", "livekit_agent"])
def test_a_tool_call_is_delegated_over_live(run, served, questions, example):
    asking = call(0, "call_1", name="weather", arguments='{"city": "Paris"}')
    served.upstream.scripts = [[asking, delta("tool_calls"), "[DONE]"], words("Take an umbrella.")]
    printed, heard, _ = run(EXAMPLES / f"{example}.py", questions[1], "--live")

    check_live_events(served)
    result = served.upstream.requests[-1]["messages"][-1]
    assert result["role"] == "tool" and "Rain in Paris" in result["content"]
    assert "Take an umbrella." in printed and "umbrella" in words_in(served, heard)


def test_pipecat_reads_a_question_aloud_after_an_interruption(run, served):
    _, heard, heard_s = run(EXAMPLES / "pipecat_tts.py", LONG_TEXT, QUESTIONS[1])

    assert heard_s > 0.4
    if served.has_real_weights:
        text = words_in(served, heard)
        assert "capital of france" in text and "interrupted" not in text
