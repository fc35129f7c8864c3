"""A client may delete an item and use its id again."""

import asyncio

import pytest

from omni_duplex.core import events
from omni_duplex.core.items import Message
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Settings, Transcription
from tests.support.cascade import shared_cascade, speech

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


async def test_a_new_clip_under_an_old_id_gets_its_own_words_and_its_answer():
    settings = Settings(speaks=False, transcription=Transcription(), max_output_tokens=2)
    conversation = await shared_cascade().conversations.open(settings)
    session, item = Session(conversation, settings), Message("a", "user", None, is_audio=True)
    try:
        session.create_item(item, audio=speech("Good morning."))
        told = session.create_response(out_of_band=True)
        await asyncio.sleep(0)  # that response now waits for the first clip's words
        session.delete_item("a")
        session.create_item(item, audio=speech("What is the capital of France?"))
        session.create_response()
        async with asyncio.timeout(30):
            while session.is_responding:
                told += session.observe(await conversation.next_output())
    finally:
        await conversation.close()
    (heard,) = (each for each in told if isinstance(each, events.InputTranscribed))
    assert (heard.item_id, "France" in heard.transcript) == ("a", True)
