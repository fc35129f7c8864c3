"""PCM, resampling, tempo and encoders."""

import io
import wave
from typing import get_args

import numpy as np
import pytest

from omni_duplex.audio.encoders import Encoder, FileFormat, encode_file
from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.audio.resample import Resampler, resample
from omni_duplex.audio.tempo import Tempo

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

RATE_HZ = 24_000
TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE_HZ) / RATE_HZ)).astype(np.float32)


def in_chunks(stream, samples, size=480):
    pieces = [stream.process(samples[at : at + size]) for at in range(0, len(samples), size)]
    return [*pieces, stream.process(samples[:0], last=True)]


def pitch_hz(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE_HZ / len(samples)


def test_every_pcm16_level_survives_a_round_trip():
    data = np.arange(-32768, 32768, dtype="<i2").tobytes()
    assert encode_pcm(decode_pcm(data, "pcm16"), "pcm16") == data


def test_loud_samples_clip_and_do_not_wrap():
    data = encode_pcm(np.array([1, 1.5, -1.5], np.float32), "pcm16")
    assert np.frombuffer(data, "<i2").tolist() == [32767, 32767, -32768]


@pytest.mark.parametrize(
    ("encoding", "codes", "levels"),
    [
        ("g711_ulaw", b"\x00\x80\xff", [-32124, 32124, 0]),
        ("g711_alaw", b"\x2a\xaa\xd5", [-32256, 32256, 8]),
    ],
)
def test_g711_follows_the_standard(encoding, codes, levels):
    assert (decode_pcm(codes, encoding) * 32768).tolist() == levels
    assert np.abs(decode_pcm(encode_pcm(TONE, encoding), encoding) - TONE).max() < 1 / 64


@pytest.mark.parametrize(
    ("data", "encoding", "fault"),
    [(b"abc", "pcm16", "3 bytes"), (np.float32("nan").tobytes(), "pcm_f32le", "NaN")],
)
def test_broken_pcm_is_named(data, encoding, fault):
    with pytest.raises(ValueError, match=fault):
        decode_pcm(data, encoding)


@pytest.mark.parametrize("to_hz", [8_000, 16_000, 22_050, 24_000])
def test_resampling_in_chunks_matches_the_whole(to_hz):
    resampler = Resampler(RATE_HZ, to_hz)
    whole = resample(TONE, RATE_HZ, to_hz)
    assert len(whole) == 2 * to_hz
    for size in (7, 480):  # the second stream shows that `last` leaves nothing behind
        joined = np.concatenate(in_chunks(resampler, TONE, size))
        np.testing.assert_allclose(joined, whole, atol=1e-6)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.0, 1.5, 4.0])
def test_tempo_changes_length_and_keeps_pitch(speed):
    tempo = Tempo(speed, RATE_HZ)
    for _ in range(2):
        changed = np.concatenate(in_chunks(tempo, TONE))
        assert len(changed) == pytest.approx(len(TONE) / speed, rel=0.05)
        assert pitch_hz(changed) == pytest.approx(440, abs=5)


@pytest.mark.parametrize("file_format", [each for each in get_args(FileFormat) if each != "pcm"])
def test_streamed_pieces_come_early_and_join_into_one_file(file_format):
    pieces = in_chunks(Encoder(file_format, streamed=True), TONE)
    data = b"".join(pieces)
    assert len(b"".join(pieces[:25])) > len(data) / 10  # a quarter of the audio has gone in
    decoded = decode_file(data, RATE_HZ, 10, "file")
    assert len(TONE) <= len(decoded) < len(TONE) + 0.1 * RATE_HZ
    assert pitch_hz(decoded) == pytest.approx(440, abs=2)
    assert data == b"".join(in_chunks(Encoder(file_format, streamed=True), TONE))


def test_a_streamed_wav_has_one_header_and_plays_to_its_end():
    data = b"".join(in_chunks(Encoder("wav", streamed=True), TONE))
    assert data.count(b"RIFF") == 1
    with wave.open(io.BytesIO(data)) as file:
        assert file.readframes(10 * RATE_HZ) == encode_pcm(TONE, "pcm16")


def test_a_whole_file_states_its_length():
    with wave.open(io.BytesIO(encode_file(TONE, "wav"))) as file:
        assert (file.getnframes(), file.getframerate()) == (len(TONE), RATE_HZ)
    assert encode_file(TONE, "pcm") == encode_pcm(TONE, "pcm16")
