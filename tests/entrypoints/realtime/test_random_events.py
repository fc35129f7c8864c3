"""Whatever a client sends, in any order: no crash, no hang, one end for each response."""

import logging
import random

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.model import Capabilities
from tests.support.misbehaviour import assert_each_response_ends_once, bursts, send_random_events
from tests.support.realtime import duplex_client, sdk_client
from tests.support.scripted import tone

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
