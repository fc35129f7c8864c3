from contextlib import closing

import numpy as np
import pytest

from omni_duplex.models import ModelOptions, load_model
from tests.support import qwen3_tts as traces
from tests.support.qwen3_tts import CLIP_FILE, everywhere, said
from tests.support.realtime import audio_of, sdk_client, transcript_of
from tests.support.server import serve
from tests.support.upstream import fake_upstream, words
from tests.support.voices import upload

pytestmark = [pytest.mark.advanced_model, pytest.mark.tts]


@everywhere
async def test_it_is_the_cascades_voice(platform_name, tmp_path, place):
    """With two checkpoints, so that a named voice has to find the one that clones."""
    tts = str(traces.TINY / "custom-voice"), str(traces.TINY / "base")
    with fake_upstream() as upstream:
        parts = {"stt": "openai/whisper-tiny", "llm_url": upstream.url, "tts": tts}
        options = ModelOptions(platform=platform_name, dtype="float32", max_sessions=2, **parts)
        with closing(load_model(options)) as model, serve(model, voices_dir=tmp_path) as server:
            upload(server, "Ann", CLIP_FILE, ref_text="Hi there.").raise_for_status()
            for voice in "Vivian", "Ann":
                upstream.scripts.append(words("Hello."))
                async with sdk_client(server) as client:
                    extra = {"language": "en", "seed": 1}
                    await client.update(audio={"output": {"voice": voice}}, extra_body=extra)
                    await client.say("Hi")
                    events = await client.until("response.done")
                assert transcript_of(events) == "Hello."
                alone = said(server, input="Hello.", voice=voice, max_new_tokens=None, **extra)
                heard = np.frombuffer(audio_of(events), np.int16)
                np.testing.assert_allclose(heard, np.frombuffer(alone, np.int16), atol=2)
            fields = traces.fields_of("custom_whole")
            traces.assert_pcm(said(server, **fields, max_new_tokens=None), "custom_whole")
