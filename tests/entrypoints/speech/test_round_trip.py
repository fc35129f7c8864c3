"""The real cascade transcribes what it said."""

import jiwer
import openai
import pytest

from tests.support.cascade import shared_cascade
from tests.support.server import serve

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]

STORY = (
    "The old man walked down to the harbor every morning before the sun came up. "
    "He carried a basket of bread, a bottle of water and a small wooden box. "
    "Nobody in the village knew what was inside it. "
    "One day a little girl followed him along the beach and asked him to open it. "
    "He smiled, sat down on a rock, and showed her a letter from his brother. "
    "It said that the ship would come home in the spring. "
    "They waited together until the evening, and then they went back to the house. "
    "The next morning there was a white sail on the water."
)


def plain(text):
    return "".join(each for each in text.lower() if each.isalpha() or each == " ")


def test_speech_longer_than_30_s_comes_back_as_its_text():
    with serve(shared_cascade()) as served:
        audio = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none").audio
        mp3 = audio.speech.create(
            model="gpt-4o-mini-tts", voice="marin", input=STORY, speed=0.9, extra_body={"seed": 1}
        )
        heard = audio.transcriptions.create(
            model="whisper-1", file=("story.mp3", mp3.content), response_format="verbose_json"
        )
    assert heard.duration > 30
    assert jiwer.wer(plain(STORY), plain(heard.text)) <= 0.05, heard.text
