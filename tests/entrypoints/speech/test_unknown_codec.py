"""Before PyAV 18.1, decoding a stream that has no decoder was a segmentation fault."""

import struct

import pytest

from tests.support.audio_files import data_url, saved, tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.mark.parametrize("format_tag", [0x0000, 0x4321, 0xFFFF], ids=hex)
def test_a_wav_with_an_unknown_format_tag_is_refused(probed, format_tag):
    wav = saved(tone())
    at = wav.index(b"fmt ") + 8
    unknown = wav[:at] + struct.pack("<H", format_tag) + wav[at + 2 :]
    refusals = {
        "file": probed.http.post("/v1/audio/transcriptions", files={"file": unknown}),
        "ref_audio": probed.http.post(
            "/v1/audio/speech", json={"input": "Hello.", "ref_audio": data_url(unknown)}
        ),
    }
    for param, response in refusals.items():
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (
            400,
            "invalid_audio",
            param,
        )
    assert probed.http.post("/v1/audio/transcriptions", files={"file": wav}).is_success
