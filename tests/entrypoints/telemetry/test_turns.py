"""What a turn leaves behind: its log line, its series, and its spans."""

import logging

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core import events, outputs
from omni_duplex.core.items import Message
from omni_duplex.core.outputs import Ending
from omni_duplex.core.pcm import silence
from omni_duplex.core.settings import Settings
from omni_duplex.entrypoints.telemetry.turn_reporter import TurnReporter
from omni_duplex.entrypoints.telemetry.turn_timer import Turn, TurnTimer
from tests.support.realtime import raw_client
from tests.support.scripted import ScriptedModel, tone
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


def committed(item_id):
    item = Message(item_id, "user", None, True)
    return [events.InputCommitted(item_id, None), events.ItemAdded(item, None)]


def created(id_, **fields):
    return [events.ResponseCreated(events.Response(id_, Settings(), **fields))]


def audio(id_, count=1):
    return [events.AudioDelta(events.Place(id_, "item", 0), silence(count))]


def done(id_, ending=Ending.COMPLETED):
    return [events.ResponseDone(events.Response(id_, Settings()), (), outputs.Ended(id_, ending))]


def timed(*steps):
    """Each step is an output or a list of events, and comes a second after the one before."""
    turns, now_s = [], [0]
    timer = TurnTimer("sess", turns.append, lambda: now_s[0])
    for step in steps:
        (timer.note_events if isinstance(step, list) else timer.note_output)(step)
        now_s[0] += 1
    return [(turn.trigger, turn.stages_s) for turn in turns]


def test_stages_count_from_the_end_of_the_speech_that_is_answered():
    assert timed(
        committed("early"),
        committed("a"),
        outputs.Transcript("early", ""),
        outputs.Transcript("a", ""),
        created("r"),
        outputs.FirstToken("r"),
        audio("r", 0),
        audio("r"),
        audio("r"),
        done("r"),
    ) == [("speech", {"transcript": 2, "first_token": 4, "first_audio": 6, "total": 8})]


def test_speech_starts_only_the_next_response_of_the_conversation():
    aside, answer, again = timed(
        committed("a"),
        created("aside", out_of_band=True),
        created("answer"),
        outputs.FirstToken("aside"),
        done("aside"),
        done("answer", Ending.TURN_DETECTED),
        outputs.FirstToken("answer"),
        created("again"),
        done("again"),
    )
    assert aside == ("request", {"first_token": 2, "total": 3})
    assert (answer, again) == (("speech", {"total": 5}), ("request", {"total": 1}))


@pytest.mark.parametrize(
    ("between", "trigger"),
    [
        ([events.ItemAdded(Message("b", "user", "Hi"), None)], "request"),
        (outputs.Started("r"), "model"),
    ],
)
def test_a_typed_or_an_unasked_turn_does_not_count_from_earlier_speech(between, trigger):
    assert timed(committed("a"), between, created("r"), done("r")) == [(trigger, {"total": 1})]


def test_a_report_has_the_same_times_everywhere(spans, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "omni_duplex")
    reader, registry = InMemoryMetricReader(), CollectorRegistry()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    stages_s = {"transcript": 0.125, "first_token": 0.25, "first_audio": 0.5, "total": 2.0}
    turn = Turn("sess_1", "resp_1", "speech", Ending.FAILED, stages_s, 11, 4)
    TurnReporter(registry, (0.3, 1)).report(turn)

    *stages, whole = spans()
    assert caplog.messages == [
        "sess_1: turn response_id=resp_1 trigger=speech ending=failed transcript_ms=125 "
        "first_token_ms=250 first_audio_ms=500 total_ms=2000 input_tokens=11 output_tokens=4 "
        f"trace_id={whole.context.trace_id:032x}"
    ]
    assert [
        (span.name, *((ns - whole.start_time) / 1e9 for ns in (span.start_time, span.end_time)))
        for span in spans()
    ] == [
        ("transcript", 0, 0.125),
        ("first_token", 0.125, 0.25),
        ("first_audio", 0.25, 0.5),
        ("turn", 0, 2),
    ]
    assert {span.parent.span_id for span in stages} == {whole.context.span_id}
    assert not whole.status.is_ok and whole.attributes["session.id"] == "sess_1"
    (histogram,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = histogram.data.data_points
    assert {point.attributes["stage"]: point.sum for point in points} == stages_s
    assert tuple(points[0].explicit_bounds) == (0.3, 1)
    for stage, elapsed_s in stages_s.items():
        labels = {"stage": stage, "trigger": "speech"}
        assert registry.get_sample_value("omni_duplex_turn_stage_seconds_sum", labels) == elapsed_s


async def test_every_served_turn_is_reported_once_and_without_its_words(spans, caplog):
    caplog.set_level(logging.DEBUG, "omni_duplex")
    model = ScriptedModel()
    model.reply = "Swordfish indeed."
    speech = encode_pcm(tone(0.3, 24_000), "pcm16")
    with serve(model) as served:
        async with raw_client(served, additional_headers={"X-Request-Id": "call-7"}) as client:
            await client.append(speech + bytes(48_000))
            await client.next("response.done")
            model.may_finish.clear()
            await client.say("Swordfish?")
            await client.next("response.output_audio.delta")
            await client.append(speech + bytes(48_000))
            await client.next("response.done")
            await client.next("response.output_audio.delta")
            name = "omni_duplex_turns_total"
            assert served.metric(name, trigger="request", ending="turn_detected") == 1
    lines = [vars(record) for record in caplog.records if vars(record).get("event") == "turn"]
    assert [(line["trigger"], line["ending"], "transcript_ms" in line) for line in lines] == [
        ("speech", "completed", True),
        ("request", "turn_detected", False),
        ("speech", "client_cancelled", True),  # the client left
    ]
    turns = [span.attributes for span in spans() if span.name == "turn"]
    ids = [(each["session.id"], each["omni_duplex.request_id"]) for each in turns]
    assert ids == [(client.log[0]["session"]["id"], "call-7")] * 3
    everything = f"{[vars(each) for each in caplog.records]} {[s.to_json() for s in spans()]}"
    assert "Swordfish" not in everything and "user said" not in everything
