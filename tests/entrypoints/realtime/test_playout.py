"""The two buffers of a call that the server paces, without a clock."""

import numpy as np
import pytest

from omni_duplex.audio.opus import PACKET_S, RTP_RATE_HZ, OpusEncoder
from omni_duplex.core import events
from omni_duplex.core.items import Span
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.entrypoints.realtime.playout import Cut, Playout
from omni_duplex.entrypoints.realtime.transports.jitter import JitterBuffer
from tests.support.scripted import tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FIRST, SECOND = events.Place("r1", "i1", 0), events.Place("r2", "i2", 0)
RTP_SAMPLES = round(PACKET_S * RTP_RATE_HZ)


def audio(place, *values):
    return events.AudioDelta(place, np.array(values, np.float32))


def test_items_play_in_order_and_a_late_chunk_is_waited_for():
    playout = Playout()
    playout.add([audio(FIRST, 1, 2, 3), audio(SECOND, 7, 8)])
    assert playout.take(4).samples.tolist() == [1, 2, 3, 0]
    playout.add([audio(FIRST, 4), events.OutputDone(FIRST, None, True, None)])
    packet = playout.take(4)
    assert (packet.samples.tolist(), packet.began, packet.drained) == ([4, 7, 8, 0], ["r2"], ["r1"])
    assert playout.buffered_samples == 0


def test_a_word_leaves_with_its_first_sound_and_a_clear_drops_the_rest():
    playout = Playout()
    words = events.TextDelta(FIRST, "ab cd", True, (Span("ab cd", 0, 2400),))
    playout.add([words, audio(FIRST, *np.ones(2400))])
    assert [word.text for word in playout.take(720).words] == ["ab"]
    assert playout.clear() == (["r1"], [Cut("r1", "i1", 30)])
    packet = playout.take(2400)
    assert not (packet.words or packet.samples.any() or playout.is_playing)


def test_a_delay_holds_back_the_start_of_each_item_alone():
    playout = Playout(delay_s=4 / OUTPUT_RATE_HZ)
    playout.add([audio(FIRST, 1, 2, 3)])
    assert [playout.take(2).samples.tolist() for _ in range(4)] == [[0, 0], [0, 0], [1, 2], [3, 0]]
    playout.add([audio(FIRST, 4)])
    assert playout.take(2).samples.tolist() == [4, 0]


def decoded(order, first_number=2**16 - 3, first_timestamp=2**32 - 2 * RTP_SAMPLES):
    """Both counters wrap within these ten packets."""
    encoder, jitter = OpusEncoder(), JitterBuffer()
    payloads = [bytes(encoder.encode(each)) for each in np.split(tone(0.2, OUTPUT_RATE_HZ), 10)]
    packets = [
        ((first_number + at) % 2**16, (first_timestamp + at * RTP_SAMPLES) % 2**32, payloads[at])
        for at in order
    ]
    return np.concatenate([samples for packet in packets for samples in jitter.add(*packet)])


def test_reordered_and_repeated_packets_sound_as_if_they_came_in_order():
    assert np.array_equal(decoded([0, 2, 1, 1, 5, 4, 3, 6, 0, 7, 8, 9]), decoded(range(10)))


def test_a_packet_that_comes_too_late_is_silence_of_its_length():
    samples = decoded([0, 1, 3, 4, 5, 6, 2, 7, 8, 9]).reshape(10, RTP_SAMPLES)
    assert [at for at, packet in enumerate(samples) if not packet.any()] == [2]
