"""Odd files and reference clips: each is converted correctly or refused."""

import base64
import socket
import struct

import numpy as np
import pytest

from omni_duplex.audio.files import decode_file, reference_clip, reference_clip_from_url
from omni_duplex.core.errors import Refused
from tests.support.audio_files import data_url, saved, tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


def decoded(data, max_seconds=60):
    return decode_file(data, 16_000, max_seconds, "file")


@pytest.mark.parametrize(
    ("rate_hz", "container", "codec", "layout"),
    [
        (8_000, "wav", "pcm_mulaw", "mono"),
        (8_000, "wav", "pcm_u8", "mono"),
        (96_000, "wav", "pcm_s24le", "stereo"),
        (44_100, "wav", "pcm_f32le", "7.1"),
        (44_100, "mp3", "libmp3lame", "stereo"),
        (22_050, "flac", "flac", "mono"),
        (48_000, "webm", "libopus", "stereo"),
        (48_000, "ogg", "libopus", "mono"),
        (44_100, "mp4", "aac", "stereo"),
        (44_100, "aiff", "pcm_s16be", "mono"),
        (8_000, "au", "pcm_mulaw", "mono"),
        (44_100, "caf", "pcm_s16le", "stereo"),
        (48_000, "mpeg", "mp2", "stereo"),
    ],
)
def test_common_files_keep_their_length_pitch_and_level(rate_hz, container, codec, layout):
    samples = decoded(saved(tone(1, rate_hz), rate_hz, container, codec, layout))
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(16_000, rel=0.03)
    peak_hz = np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)
    assert peak_hz == pytest.approx(440, abs=2)
    assert samples.std() == pytest.approx(tone().std(), rel=0.1)


def test_truncated_files_and_false_lengths_give_the_audio_that_is_there():
    data = saved(tone())
    at = data.index(b"data") + 4
    assert len(decoded(data[: at + 4 + 8_000])) == 4_000
    for declared in (0, 2**31 - 1, 2**32 - 1):
        assert len(decoded(data[:at] + struct.pack("<I", declared) + data[at + 4 :])) == 16_000


def test_silence_and_very_short_files_are_audio():
    assert not decoded(saved(np.zeros(16_000, np.float32))).any()
    assert len(decoded(saved(tone(0.05)))) == 800


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "damaged"),
        (b"not audio at all" * 100, "damaged"),
        (saved(tone()).partition(b"data")[0] + b"data\0\0\0\0", "no samples"),
        (saved(np.full(100, np.nan, np.float32), codec="pcm_f32le"), "NaN"),
        (saved(tone(), rate_hz=1), "1 Hz"),
    ],
    ids=["empty", "text", "header only", "nan", "absurd rate"],
)
def test_broken_files_are_refused_by_field(data, fault):
    with pytest.raises(Refused, match=fault) as refusal:
        decoded(data)
    assert refusal.value.param == "file"


def test_randomly_damaged_files_never_raise_anything_else():
    random = np.random.default_rng(0)
    refused = 0
    for container, codec in [("wav", "pcm_s16le"), ("flac", "flac"), ("mp4", "aac")]:
        original = np.frombuffer(saved(tone(0.2), container=container, codec=codec), np.uint8)
        for _ in range(60):
            data = original.copy()
            data[random.integers(-200, 60, 4)] = random.integers(0, 256, 4)
            try:
                assert np.isfinite(decoded(data.tobytes())).all()
            except Refused:
                refused += 1
    assert 0 < refused < 180


def level(samples):
    """The amplitude at the tone's pitch, as a share of the tone's own."""
    return np.abs(np.fft.rfft(samples))[round(440 * len(samples) / 16_000)] * 4 / len(samples)


def overwritten(data, start, end):
    """Noise between those shares of the file."""
    start, end = int(start * len(data)), int(end * len(data))
    return data[:start] + np.random.default_rng(0).bytes(end - start) + data[end:]


CODECS = [("mp3", "libmp3lame"), ("adts", "aac"), ("flac", "flac"), ("mp4", "aac")]
CODECS += [("ogg", "libopus"), ("mpegts", "mp2")]


@pytest.mark.parametrize(("container", "codec"), CODECS)
def test_bad_packets_lose_only_themselves_unless_they_are_most_of_the_file(container, codec):
    data = saved(tone(10, 48_000), 48_000, container, codec)
    samples = decoded(overwritten(data, 0.5, 0.52))
    assert len(samples) >= 7.9 * 16_000  # an Ogg page holds a second
    assert level(samples[:16_000]) == pytest.approx(1, abs=0.1)
    assert level(samples[-20_000:-4_000]) == pytest.approx(1, abs=0.1)
    with pytest.raises(Refused, match="damaged"):
        decoded(overwritten(data, 0.15, 0.85))


@pytest.mark.parametrize("pauses", [1, 100])
def test_amr_comfort_noise_is_a_pause_however_long(pauses):
    speech = (b"\x3c" + bytes(range(31))) * 10  # frames of 20 ms at 12.2 kbit/s
    pause = b"\x44" + bytes(5) + b"\x7c" * 7  # comfort noise, then frames without data
    samples = decoded(b"#!AMR\n" + speech + pause * pauses + speech)
    assert len(samples) == (20 + 8 * pauses) * 320
    assert samples[:3_200].any() and samples[-3_200:].any()


def test_a_few_samples_that_are_not_numbers_become_silence():
    samples = tone()
    samples[[100, 9_000]] = np.nan, np.inf
    expected = np.nan_to_num(samples, posinf=0)
    np.testing.assert_array_equal(decoded(saved(samples, codec="pcm_f32le")), expected)


@pytest.mark.parametrize(
    ("container", "codec"), [("ogg", "libopus"), ("adts", "aac"), ("mp3", "libmp3lame")]
)
def test_the_format_may_change_in_mid_stream(container, codec):
    data = saved(tone(2, 48_000), 48_000, container, codec)
    data += saved(tone(2, 24_000), 24_000, container, codec, "stereo")
    for samples in (decoded(data), reference_clip(data, "ref_audio").samples_16k):
        assert len(samples) == pytest.approx(64_000, rel=0.06)
        assert level(samples[8_000:24_000]) == pytest.approx(1, abs=0.1)
        assert level(samples[-24_000:-8_000]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("layout", "gains"),
    [
        ("stereo", [1, -1]),
        ("stereo", [-0.8, 1]),
        ("3.0", [1, -0.5, -0.5]),
        ("5.1", [1, 1, 0, 0, -1, -1]),
        ("stereo", [0, 1]),
    ],
)
@pytest.mark.parametrize("hum", [0, 0.6])
def test_channels_do_not_cancel(layout, gains, hum):
    shared = hum * np.sin(2 * np.pi * 50 * np.arange(48_000) / 16_000)
    channels = 0.5 * np.outer(tone(3), gains) + shared[:, None]
    data = saved(channels.astype(np.float32), layout=layout)
    for samples in (decoded(data), reference_clip(data, "ref_audio").samples_16k):
        assert level(samples) == pytest.approx(0.5 * np.abs(gains).mean(), rel=0.05)


def test_unrelated_channels_are_averaged():
    channels = np.random.default_rng(0).normal(0, 0.1, (16_000, 2)).astype(np.float32)
    samples = decoded(saved(channels, codec="pcm_f32le", layout="stereo"))
    np.testing.assert_allclose(samples, channels.mean(axis=1), atol=1e-6)


def test_a_small_file_that_decodes_to_long_audio_stops_at_the_limit():
    data = saved(np.zeros(8_000 * 600, np.float32), 8_000, "flac", "flac")
    with pytest.raises(Refused, match="limit of 5 s"):
        decoded(data, max_seconds=5)
    assert len(decoded(saved(tone(5)), max_seconds=5)) == 80_000


def test_a_16_khz_reference_is_exact_and_cut_to_16_s():
    data = saved(tone(20))
    levels = np.frombuffer(data[data.index(b"data") + 8 :], "<i2")
    clip = reference_clip_from_url(data_url(data), "ref_audio")
    np.testing.assert_array_equal(clip.samples_16k, levels[: 16 * 16_000] / 32768)
    assert len(clip.samples_24k) == 16 * 24_000
    wrapped = "data:audio/wav;base64," + base64.encodebytes(data).decode()
    assert reference_clip_from_url(wrapped, "ref_audio") == clip
    assert reference_clip(saved(tone(19)), "ref_audio") != clip


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        (data_url(saved(tone(0.05))), "0.05 s"),
        (data_url(saved(np.zeros(16_000, np.float32))), "silent"),
        ("data:audio/wav;base64,é!", "base64"),
    ],
    ids=["short", "silent", "not base64"],
)
def test_useless_references_are_refused(url, fault):
    with pytest.raises(Refused, match=fault):
        reference_clip_from_url(url, "ref_audio")


def test_no_url_is_fetched_and_no_path_opened(tmp_path):
    path = tmp_path / "voice.wav"
    path.write_bytes(saved(tone()))
    with socket.create_server(("127.0.0.1", 0)) as mock:
        address = f"http://127.0.0.1:{mock.getsockname()[1]}/voice.wav"
        for name in (address, path.as_uri(), str(path)):
            with pytest.raises(Refused, match="data URL"):
                reference_clip_from_url(name, "ref_audio")
            for playlist in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{name}'\n",
            ):
                with pytest.raises(Refused):
                    decoded(playlist.encode())
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
