"""`stream_text`: text enters the Talker as it arrives."""

import asyncio
import random
import re
import unicodedata
from collections import deque

import pytest

from omni_duplex.entrypoints.limits import Limits
from omni_duplex.models.qwen3_tts import text_feed
from omni_duplex.models.qwen3_tts.passages import MAX_PASSAGE_TOKENS
from omni_duplex.models.qwen3_tts.text_feed import TextFeed
from omni_duplex.models.qwen3_tts.tokens import WORDS, read_tokenizer
from tests.support import qwen3_tts as traces
from tests.support.qwen3_tts import FRAME_SAMPLES, RUNS, everywhere
from tests.support.scripted import ScriptedModel
from tests.support.server import serve, wait_until
from tests.support.speech_stream import kinds, of, stream

pytestmark = pytest.mark.tts

core, cpu = pytest.mark.core_model, pytest.mark.cpu
STEPWISE = {"stream_text": True, "stream_audio": True, "response_format": "pcm"}


class Pieces(deque):
    """Text that has all arrived, in these pieces."""

    def take(self):
        return self.popleft() if self else None

    async def wait(self):
        pass


async def passages_of(pieces, encode):
    feed = TextFeed(pieces[0], Pieces(pieces[1:]), encode)
    passages = [each async for each in feed.passages()]
    assert all(each.is_complete for each in passages)
    return [each.ids for each in passages]


def used_ratios(server):
    return set(server.service.model.usage().cache_used_ratio.values())


def frames_until(client, frame_count):
    """The audio that comes until there is that much of it."""
    pcm = b""
    while len(pcm) < 2 * FRAME_SAMPLES * frame_count:
        pcm += client.until("binary")[-1]["data"]
    return pcm


@core
@cpu
async def test_any_chunks_give_the_tokens_of_the_whole_text():
    encode, draw = read_tokenizer(traces.TINY / "base"), random.Random(0)
    atoms = [*"aes'.,\n1=你。कि", " ", " ", "the", "'re", "\u0301", "\u0315", "\u0338", "😀"]
    for _ in range(200):
        text = "".join(draw.choices(atoms, k=12)) + draw.choice(["a", "a.", "a.\n", "a \n "])
        whole = re.sub(" +", " ", unicodedata.normalize("NFC", text)).strip()
        for split in encode, WORDS.findall:  # the second tells apart what any vocabulary could
            for pieces in list(text), [text[:7], text[7:]]:
                assert await passages_of(pieces, split) == [split(whole)], ascii(text)


@core
@cpu
@pytest.mark.parametrize(
    ("sentence", "ending"),
    [("It costs 3.50 at example.com. ", "com."), ("你好，这是一句话。", "。"), ("word ", "word")],
)
async def test_a_long_text_is_cut_between_sentences_or_else_words(sentence, ending):
    text = sentence * (500 // len(sentence))
    passages = ["".join(each) for each in await passages_of(list(text), list)]
    assert len(passages) > 2 and all(each.endswith(ending) for each in passages)
    assert max(map(len, passages)) <= MAX_PASSAGE_TOKENS
    assert "".join(passages).replace(" ", "") == text.replace(" ", "")


@core
@cpu
async def test_an_endless_word_is_not_held_back_and_endless_space_yields_to_the_loop():
    feed = TextFeed("a", more := Pieces(["a" * 100] * 100), list)
    assert len((await anext(feed.passages())).ids) == MAX_PASSAGE_TOKENS
    assert len(more) == 97

    spaces = Pieces(" " * 1000)
    reading = asyncio.create_task(anext(TextFeed(" ", spaces, list).passages(), None))
    await asyncio.sleep(0)
    assert 900 < len(spaces) < 1000
    assert await reading is None


@everywhere
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=core if "icl" in name else pytest.mark.advanced_model)
        for name, run in RUNS.items()
        if not run["request"]["non_streaming_mode"]
    ],
)
def test_a_run_fed_letter_by_letter_starts_early_and_gives_its_trace(served, name, place):
    fields = traces.fields_of(name) | {"non_streaming_mode": None}
    text, has_queue = fields.pop("input"), RUNS[name]["queued_text_rows"] > 0
    with stream(served(RUNS[name]["checkpoint"]), **STEPWISE, **fields) as client:
        for letter in text[:-1]:
            client.send("input.text", text=letter)
        early = client.until("binary") if has_queue else []
        client.say(text[-1])
        messages = early + client.until("session.done")
    assert of(messages, "audio.done", "finish_reason") == ["stop"]
    assert of(messages, "session.done", "total_sentences") == [1]
    traces.assert_pcm(b"".join(of(messages, "binary", "data")), name)


@core
@cpu
def test_each_token_gives_a_frame_that_is_sent_before_the_next_is_awaited(served):
    server = served("custom-voice")
    with stream(server, **STEPWISE, initial_codec_chunk_frames=30, seed=1) as client:
        client.send("input.text", text="1234")  # a token for each digit, and the last is held
        assert len(frames_until(client, 3)) == 3 * 2 * FRAME_SAMPLES
        client.send("input.text", text="5")
        assert len(frames_until(client, 1)) == 2 * FRAME_SAMPLES
        client.send("input.cancel")
        messages = client.until("session.done")
    assert kinds(messages) == ["audio.done", "session.done"]
    assert (messages[0]["finish_reason"], used_ratios(server)) == ("cancelled", {0})


@core
@cpu
def test_the_model_cannot_end_before_it_has_had_all_the_text(served, monkeypatch):
    talker = (server := served("custom-voice")).service.model.text_to_speech.stages.talker.talker
    head, end_code = talker.head, talker.config.codec_eos_token_id

    def eager_to_end(hidden):
        logits = head(hidden)
        logits[:, end_code] = 1000
        return logits

    monkeypatch.setattr(talker, "head", eager_to_end)
    with stream(server, **STEPWISE) as client:
        client.say("12", "345")
        (size_bytes,) = of(client.until("session.done"), "audio.done", "total_bytes")
    assert size_bytes == 5 * 2 * FRAME_SAMPLES


@pytest.mark.advanced_model
@cpu
def test_a_writer_that_stalls_gives_up_its_slot_and_then_its_socket(models, monkeypatch):
    monkeypatch.setattr(text_feed, "PATIENCE_S", 0.01)
    model = models("custom-voice", "cpu")
    with serve(model) as server, stream(server, **STEPWISE, **traces.GREEDY) as client:
        client.send("input.text", text="Hi")  # held back, until the patience ends
        client.until("binary")
        wait_until(lambda: used_ratios(server) == {0})
    monkeypatch.setattr(text_feed, "PATIENCE_S", 600)
    limits = Limits(speech_idle_timeout_s=0.5)
    with serve(model, limits) as server, stream(server, **STEPWISE) as client:
        client.send("input.text", text="12")
        assert of(client.until("error"), "error", "code") == ["idle_timeout"]
        wait_until(lambda: used_ratios(server) == {0})


@core
@cpu
def test_a_unit_that_is_cut_short_takes_the_rest_of_its_utterance_with_it(served):
    with stream(served("custom-voice"), **STEPWISE, max_new_tokens=2) as client:
        client.send("input.text", text="1234")
        assert client.until("audio.done")[-1]["finish_reason"] == "length"
        client.say("5678")
        client.say()
        assert kinds(client.until("session.done")) == ["session.done"]
        assert of(client.until("session.done"), "session.done", "total_sentences") == [0]


@core
@cpu
@pytest.mark.parametrize("fields", [{}, {"split_granularity": "sentence"}])
def test_it_is_refused_with_splitting_and_by_other_models(fields):
    with serve(ScriptedModel()) as server, stream(server, **STEPWISE, **fields) as client:
        (message,) = of(client.until("error"), "error", "message")
    assert ("needs split_granularity" if fields else "needs whole sentences") in message
