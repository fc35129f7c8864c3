"""What the upstream learns of a session, and what an operator learns of the upstream."""

import logging
from contextlib import aclosing, closing, suppress

import pytest

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.items import Message
from omni_duplex.core.model import Usage
from omni_duplex.core.settings import Settings
from omni_duplex.models import load_model
from omni_duplex.models.cascade import upstream_monitor
from omni_duplex.models.cascade.chat import Question
from omni_duplex.models.cascade.remote_chat import RemoteChatModel, Upstream
from omni_duplex.models.options import ModelOptions
from tests.support.priority import urgent
from tests.support.realtime import audio_of, sdk_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve, wait_until
from tests.support.upstream import HANG, Raw, delta, fake_upstream, words

pytestmark = pytest.mark.cpu
core = pytest.mark.core_model

QUESTION = Question(Settings(session_id="sess_1"), (Message("a", "user", "Hi"),))


@pytest.fixture
def upstream():
    with fake_upstream() as server:
        yield server


@pytest.fixture
def remote(upstream):
    return RemoteChatModel(Upstream(upstream.url, None), ModelOptions())


@pytest.fixture
def state_after(upstream, remote):
    async def ask(script):
        upstream.scripts, chat = [script], remote.open()
        with suppress(ResponseFailed):
            async with aclosing(chat.answer(QUESTION, urgent)) as pieces:
                async for piece in pieces:
                    if piece == "Interrupt":
                        break
        await chat.close()
        return remote.monitor.health().state

    return ask


@core
async def test_only_the_upstreams_own_faults_count_against_it(upstream, remote, state_after):
    interrupted = [delta(content="Interrupt"), HANG]
    scripts = [400, interrupted, 503, 400, interrupted, words("Fine."), [delta(content="Cut")]]
    states = [await state_after(script) for script in scripts]
    assert states == ["ok", "ok", "failing", "failing", "failing", "ok", "failing"]
    counts = {"completed": 1, "cancelled": 2, "refused": 2, "failed": 2}
    assert remote.monitor.health().requests == counts
    assert upstream.session_ids == ["sess_1"] * len(scripts)


@core
async def test_a_probe_ends_an_outage_but_not_failing_completions(upstream, remote, state_after):
    def probed(status):
        upstream.listing = Raw([], status)
        remote.monitor.probe()
        return remote.monitor.health().state

    assert [await state_after(500), probed(200), probed(502)] == ["failing"] * 2 + ["unreachable"]
    assert [await state_after(500), probed(200)] == ["unreachable", "ok"]


@core
def test_an_idle_server_shows_an_outage_and_stays_ready(upstream, remote, monkeypatch):
    monkeypatch.setattr(upstream_monitor, "PROBE_INTERVAL_S", 0.01)
    model = ScriptedModel()
    model.usage = lambda: Usage({}, {}, 0, remote.monitor.health())
    with serve(model) as served, closing(remote.monitor):
        remote.monitor.start()
        assert served.http.get("/health").json() == {"status": "ready", "llm_upstream": "ok"}
        upstream.listing = Raw([], 503)
        wait_until(lambda: served.metric("omni_duplex_llm_upstream_state", state="unreachable"))
        assert served.metric("omni_duplex_llm_upstream_state", state="ok") == 0
        health = served.http.get("/health")
    assert health.status_code == 200
    assert health.json() == {"status": "ready", "llm_upstream": "unreachable"}


@pytest.mark.advanced_model
async def test_the_real_cascade_sizes_itself_and_times_a_spoken_turn(upstream, caplog):
    caplog.set_level(logging.INFO, "omni_duplex")
    options = ModelOptions(llm_url=upstream.url, stt="openai/whisper-tiny")
    with closing(load_model(options)) as model, serve(model) as served:
        assert f"--max-sessions defaults to {model.max_sessions}." in caplog.text
        upstream.scripts = [words("What is the capital of France?"), words("Paris, of course.")]
        async with sdk_client(served) as client:
            await client.say("Ask me something.")
            question = audio_of(await client.until("response.done"))
            await client.append(question + bytes(48_000))
            await client.next("response.done")
        assert served.http.get("/health").json()["llm_upstream"] == "ok"
        completed = served.metric("omni_duplex_llm_upstream_requests_total", outcome="completed")
    assert completed == 3  # with the warm-up
    assert upstream.session_ids[1:] == [client.log[0]["session"]["id"]] * 2
    typed, spoken = [vars(each) for each in caplog.records if vars(each).get("event") == "turn"]
    stages = ["transcript_ms", "first_token_ms", "first_audio_ms", "total_ms"]
    assert [name for name in spoken if name.endswith("_ms")] == stages
    assert [name for name in typed if name.endswith("_ms")] == stages[1:]
    assert "France" not in caplog.text and "Paris" not in caplog.text
