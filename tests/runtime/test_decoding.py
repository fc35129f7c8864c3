"""Plain WAV uploads pass the decoder by, and must come out as it would give them."""

import numpy as np
import pytest

from omni_duplex.audio.files import AudioTooLong, decode_file
from omni_duplex.bench.clips import wav_file
from omni_duplex.core.errors import Refused
from omni_duplex.runtime import decoding
from tests.support.priority import background

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

NOISE = np.random.default_rng(0).uniform(-1, 1, 300_001).astype(np.float32)


@pytest.mark.parametrize("source_hz", [8000, 16_000, 44_100])
async def test_a_plain_file_gives_the_decoders_samples(source_hz, monkeypatch):
    monkeypatch.setattr(decoding, "decode_pieces", None)
    data = wav_file(NOISE, source_hz)
    samples = await decoding.decode_upload(data, 16_000, 60, background())
    expected = decode_file(data, 16_000, 60, "file")
    assert (samples.shape, samples.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(samples, expected, atol=1e-6)
    with pytest.raises(AudioTooLong, match="limit of 6 s"):
        await decoding.decode_upload(data, 16_000, 6, background())


async def test_a_damaged_file_fares_as_in_the_decoder():
    whole = wav_file(NOISE[:4000], 16_000)
    cuts = [whole[:end] for end in (0, 3, 20, 43, 44, 1001)]
    sizes = [
        whole[:at] + 4 * byte + whole[at + 4 :] for at in (4, 16, 40) for byte in (b"\0", b"\xff")
    ]
    for data in cuts + sizes:
        try:
            expected = decode_file(data, 16_000, 60, "file")
        except Refused as refusal:
            with pytest.raises(Refused, match=refusal.message):
                await decoding.decode_upload(data, 16_000, 60, background())
        else:
            samples = await decoding.decode_upload(data, 16_000, 60, background())
            np.testing.assert_array_equal(samples, expected)
