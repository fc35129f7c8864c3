"""Whatever a client sends, in any order: no crash, no hang, one end for each response."""

import logging
import random
import signal

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.model import Capabilities
from omni_duplex.entrypoints.limits import Limits
from tests.support.misbehaviour import (
    WAYS_TO_LEAVE,
    assert_each_response_ends_once,
    bursts,
    leave_in_mid_work,
    send_random_events,
)
from tests.support.realtime import duplex_client, sdk_client
from tests.support.scripted import ScriptedModel, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SPEECH = encode_pcm(tone(0.4, 24_000), "pcm16")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("connect", [sdk_client, duplex_client])
async def test_random_events(scripted, model, connect, seed, caplog):
    chance = random.Random(seed)
    model.capabilities = Capabilities(seed % 2 == 1, calls_tools=True, transcribes=True)
    async with connect(scripted) as client:
        for _ in bursts(client, 60):
            if chance.random() < 0.5:
                model.may_finish.clear()
            await send_random_events(client, chance, SPEECH)
            model.may_finish.set()
        await assert_each_response_ends_once(client)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", range(4))
async def test_random_events_and_a_departure_in_mid_work(seed, caplog):
    chance, model = random.Random(seed), ScriptedModel(16, decides_to_listen=seed % 2 == 1)
    model.may_finish.clear()  # so responses pile up, in band and out of it
    with serve(model, Limits(resume_grace_s=0.1, drain_timeout_s=0.1)) as served:
        for way in WAYS_TO_LEAVE * 6:
            await leave_in_mid_work(served, chance, SPEECH, way)
        wait_until(lambda: model.open_conversations == 0)
        assert served.http.get("/health").is_success
        await leave_in_mid_work(
            served,
            chance,
            SPEECH,
            "SIGTERM",
            lambda: served.server.handle_exit(signal.SIGTERM, None),
        )
    assert model.open_conversations == 0
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
