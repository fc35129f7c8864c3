"""The turn rules and the limits on the tiny checkpoint, through core's Conversation.

Its random weights follow the unit protocol but no instruction, so a test that needs the model to
want something puts those tokens in place of the sampler's proposals.
"""

from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.core import outputs
from omni_duplex.core.errors import Exhausted, Refused, SpeechCutShort
from omni_duplex.core.model import ResponseRequest, SpeechRequest
from omni_duplex.core.outputs import Ending
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Instructions, ReadAloud, Sampling, UserMessage, Voice
from omni_duplex.core.turns import Phase
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.models.minicpmo.options import Script
from omni_duplex.models.minicpmo.session import tts
from omni_duplex.models.minicpmo.stages.talker import TalkerRequest
from omni_duplex.runtime import frame_loop
from tests.support import minicpmo as traces
from tests.support.priority import background
from tests.support.units import duplex, opened, unit, until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]

WORD = 294  # " me"


@pytest.fixture
def model():
    model = traces.tiny_model()
    yield model
    assert model.usage().cache_used_ratio["flow"] == pytest.approx(0)
    assert model.usage().cache_used_ratio["talker"] == 0


@pytest.fixture
def stages(model):
    return model.conversations.stages


@pytest.fixture
def tokens(stages):
    return stages.tokens


@pytest.fixture
def wishes(stages, tokens, monkeypatch):
    """What the sampler is to propose next; when that runs out, it listens or ends the unit."""
    wished, stage = [], stages.thinker
    run = stage.run

    def proposals(item):
        made = []
        while len(made) < len(item.steps):
            is_reached = not made or made[0] == item.tokens[-1]  # else the guess was wrong
            fallback = tokens.listen if len(item.steps) == 2 and not made else tokens.chunk_eos
            made.append(wished.pop(0) if wished and is_reached else fallback)
        return made

    def wishful_run(items):
        pairs = zip(items, run(items), strict=True)
        return [result._replace(proposals=proposals(item)) for item, result in pairs]

    monkeypatch.setattr(stage, "run", wishful_run)
    return wished


async def pattern(conversation, count, **hints):
    ends = [(await unit(conversation, **hints))[-1] for _ in range(count)]
    return "".join("L" if end.is_listen else "E" if end.end_of_turn else "s" for end in ends)


def a_turn(tokens):
    return [tokens.speak, WORD, tokens.turn_eos, tokens.chunk_eos]


@pytest.mark.parametrize("cloned", [False, True])
@pytest.mark.parametrize("speaks", [False, True])
async def test_a_seed_is_answered_on_silence_and_then_there_is_silence(
    model, stages, tokens, wishes, cloned, speaks
):
    voice = Voice(reference=stages.voices.default if cloned else None)
    wishes += [tokens.listen, *a_turn(tokens), *a_turn(tokens)]
    async with opened(model, replace(duplex(UserMessage("Hi"), speaks), voice=voice)) as talk:
        assert await pattern(talk, 1) == "L"
        told = await unit(talk)
        assert any(isinstance(each, outputs.Audio) for each in told) == speaks
        assert (told[-1].text, told[-2].ending) == (" me", Ending.COMPLETED)
        assert await pattern(talk, 2) == "LL"
    assert wishes == a_turn(tokens)


async def test_what_counts_as_speech(model, tokens, wishes):
    speech = traces.speech()[16_000:32_000]
    for samples, hint, expected in [
        (None, None, "L"),
        (speech, False, "L"),
        (speech, None, "E"),
        (None, True, "E"),
    ]:
        wishes[:] = [tokens.listen] * (expected == "E") + a_turn(tokens)
        async with opened(model, duplex()) as talk:
            assert await pattern(talk, 1, samples=samples, is_speech=hint) == "L"
            assert await pattern(talk, 1, is_speech=False) == expected


async def test_a_turn_of_start_controls_alone_leaves_the_seed_pending(model, tokens, wishes):
    wishes += [tokens.speak, tokens.listen, tokens.turn_eos, tokens.chunk_eos, *a_turn(tokens) * 2]
    async with opened(model, duplex(UserMessage("Hi"))) as talk:
        assert await pattern(talk, 3) == "EEL"


@pytest.mark.parametrize("then", ["completion", "cancel", "eviction", "rebuild"])
async def test_the_base_start_is_delayed_by_forced_listening_and_never_repeats(
    model, tokens, wishes, then
):
    limits = {"basic_window_high_tokens": 60, "basic_window_low_tokens": 50}
    window = {"sliding_window_mode": "basic", **limits} if then == "eviction" else {}
    settings = duplex(ReadAloud("Hi"), force_listen_count=1, silence_gate=False, **window)
    wishes += [WORD] if then == "cancel" else [WORD, tokens.turn_eos]
    async with opened(model, settings) as talk:
        assert await pattern(talk, 1) + await pattern(talk, 1, force_listen=True) == "LL"
        started, *_, ended = await unit(talk)
        assert (ended.is_listen, ended.text) == (False, " me")
        if then == "cancel":
            talk.cancel(started.response_id)
        elif then == "rebuild":
            talk.configure(replace(settings, instructions=Instructions("Be brief.")))
        assert await pattern(talk, 4) == "LLLL"
        assert talk._dialogue.context.tokens.count(tokens.speak) == (then != "eviction")


async def test_rejected_and_discarded_tokens_leave_no_trace(model, tokens, wishes):
    other = 334
    wishes += [tokens.speak, *[WORD] * 9, other]  # the last would make 28 characters or more
    async with opened(model, duplex(silence_gate=False)) as talk:
        assert (await unit(talk))[-1].text == " me" * 9
        dialogue = talk._dialogue
        assert list(dialogue.history) == [tokens.speak, *[WORD] * 9]
        assert dialogue.context.tokens[-3:] == [WORD, tokens.chunk_eos, tokens.unit_end]
        assert dialogue.policy.phase is Phase.SPEAKING


async def test_listen_after_the_turns_end_keeps_the_units_text(model, tokens, wishes):
    wishes += [tokens.speak, WORD, tokens.turn_eos, tokens.listen]
    async with opened(model, duplex(speaks=True, silence_gate=False)) as talk:
        ended = (await unit(talk))[-1]
    assert (ended.is_listen, ended.text, ended.end_of_turn) == (False, " me", True)


async def test_forced_listening_closes_an_open_turn_and_resets_the_talker(model, tokens, wishes):
    wishes += [tokens.speak, WORD, tokens.chunk_eos, tokens.speak, WORD]
    log = traces.watch()
    async with opened(model, duplex(speaks=True, silence_gate=False)) as talk:
        await unit(talk)
        assert (await unit(talk, force_listen=True))[0].ending is Ending.TURN_DETECTED
        assert talk._dialogue.context.tokens[-3:] == [
            tokens.turn_eos,
            tokens.listen,
            tokens.unit_end,
        ]
        await unit(talk)
    assert [item.cached_len for item, _ in traces.of_kind(log, TalkerRequest)] == [0, 0]


async def test_closing_tokens_ride_in_the_next_units_prefill(model, tokens):
    log = traces.watch()
    async with opened(model, duplex(silence_gate=False)) as talk:
        assert await pattern(talk, 2) == "LL"
    _prompt, _first, (second, _) = traces.of_kind(log, ExtendRequest)
    assert list(second.tokens[:3]) == [tokens.listen, tokens.unit_end, tokens.unit]


async def test_a_full_context_slides_and_keeps_the_prompt(model, stages, monkeypatch):
    monkeypatch.setattr(stages, "max_context", 512)
    async with opened(model, duplex(UserMessage("Remember me"))) as talk:
        context, lengths = talk._dialogue.context, []
        prompt = list(context.tokens)
        for _ in range(45):
            await unit(talk)
            lengths.append(len(context.tokens))
        assert context.tokens[: len(prompt)] == prompt
    assert 512 - (11 + 20 + 3) < max(lengths) <= 512  # less the room that a unit may need
    assert min(np.diff(lengths)) < -100


async def test_a_long_turn_restarts_the_talker_from_its_last_unit(
    model, stages, tokens, wishes, monkeypatch
):
    decoder = stages.speech.talker.talker.decoder
    monkeypatch.setattr(decoder, "config", replace(decoder.config, max_positions=70))
    wishes += [tokens.speak, WORD, tokens.chunk_eos] * 4
    log = traces.watch()
    async with opened(model, duplex(speaks=True, silence_gate=False)) as talk:
        assert await pattern(talk, 4) == "ssss"
    said = [item for item, _ in traces.of_kind(log, TalkerRequest)]
    assert all(item.cached_len + len(item.inputs) + 26 <= 70 for item in said)
    assert (said[-1].cached_len, len(said[-1].inputs)) == (0, 2 + 25 + 2)


async def test_a_full_server_refuses_newcomers_until_a_session_leaves(model, stages, monkeypatch):
    monkeypatch.setattr(stages, "max_sessions", 1)
    async with opened(model, duplex()):
        with pytest.raises(Exhausted):
            await model.conversations.open(duplex())
    async with opened(model, duplex()) as talk:
        assert await pattern(talk, 1) == "L"


@pytest.mark.parametrize("stage", ["thinker", "talker", "code2wav"])
async def test_a_failed_step_ends_the_response_and_the_session_goes_on(
    model, stages, monkeypatch, stage
):
    speech, settings = stages.speech, replace(duplex(speaks=True), max_output_tokens=3)
    broken = {"thinker": stages.thinker, "talker": speech.talker, "code2wav": speech.code2wav}
    async with opened(model, settings) as talk:
        with monkeypatch.context() as patch:
            patch.setattr(broken[stage], "run", lambda items: 1 / 0)
            talk.respond(ResponseRequest("first", settings, ()))
            assert (await until(talk, outputs.Ended))[-1].ending is Ending.FAILED
        talk.respond(ResponseRequest("second", settings, ()))
        told = await until(talk, outputs.Ended)
    assert told[-1].response_id == "second"
    assert told[-1].ending is not Ending.FAILED
    assert any(isinstance(each, outputs.Audio) for each in told)


async def test_a_rebuilt_cache_continues_the_trace(model):
    trace = traces.record("duplex_token_cap")
    settings = replace(traces.trace_settings(trace, None), speaks=False)
    async with opened(model, settings) as talk:
        for expected in trace["units"]:
            talk._dialogue.context.forget_cache()
            ended = (await unit(talk, traces.trace_samples(trace, expected["index"])))[-1]
            assert (ended.is_listen, ended.text) == (expected["is_listen"], expected["text"])


async def test_text_that_cannot_fit_is_refused_by_name(model):
    with pytest.raises(Refused, match="longer than the 1024 tokens") as refusal:
        await model.conversations.open(replace(duplex(), instructions=Instructions("zq " * 1000)))
    assert refusal.value.param == "instructions"


async def test_runaway_speech_is_stopped_by_a_budget_tied_to_its_text(model, monkeypatch):
    monkeypatch.setattr(tts, "_BUDGET_GRACE_S", 1)
    chunks, request = [], SpeechRequest(ReadAloud("Hi"), sampling=Sampling(seed=1))
    with pytest.raises(SpeechCutShort):  # the end code is blocked for two seconds
        async for chunk in model.text_to_speech.speak(request, background()):
            chunks.append(chunk.samples)
    assert sum(map(len, chunks)) == 960 * (35 + 3)


@pytest.mark.parametrize("text", ["One sentence here. " * 90, "字" * 900, "word " * 500])
def test_long_text_is_read_in_passages_that_fit_and_lose_nothing(text):
    passages = tts.cut_passages(text)
    assert all(len(each.encode()) <= tts.MAX_PASSAGE_BYTES for each in passages)
    assert "".join(passages).replace(" ", "") == text.replace(" ", "")


async def test_a_superseded_turn_ends_even_if_its_successor_was_cancelled(model, tokens, wishes):
    wishes += [tokens.speak, WORD, tokens.chunk_eos]
    settings = duplex(silence_gate=False)
    async with opened(model, settings) as talk:
        unread = await unit(talk)
        session = Session(talk, settings)
        session.create_response()
        session.cancel_response()
        for output in unread + await unit(talk):
            session.observe(output)
        assert not session.is_responding


async def test_a_response_that_never_begins_ends_at_the_cap_on_made_up_input(model, monkeypatch):
    monkeypatch.setattr(frame_loop, "MAX_REQUESTED_S", 3)
    settings = duplex(script=Script(listen_units=40))
    async with opened(model, settings) as talk:
        talk.respond(ResponseRequest("asked", settings, ()))
        *units, ended = await until(talk, outputs.Ended)
    assert (len(units), ended.ending) == (4, Ending.MAX_OUTPUT_TOKENS)
