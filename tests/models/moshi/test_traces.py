"""The authors' traces, on the tiny checkpoints in float32."""

import asyncio
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from omni_duplex.core.settings import Instructions, Sampling
from omni_duplex.models.moshi import prompt
from tests.support import moshi as traces
from tests.support.moshi import RUNS, arrays, everywhere, model_of

pytestmark = [pytest.mark.core_model, pytest.mark.omni]

every_run = pytest.mark.parametrize("name", RUNS)


@everywhere
@every_run
async def test_alone(tiny, place, name, monkeypatch):
    checkpoint, options = model_of(name)
    model = tiny(checkpoint, **options)
    steps = traces.record_steps(monkeypatch, model)
    await traces.replay(model, name)
    traces.assert_ids(name, steps)
    assert steps[0][0].position == RUNS[name].get("prompt_positions", 0)


@everywhere
@every_run
async def test_hidden_states_and_logits(platform_name, place, name, monkeypatch):
    checkpoint, options = model_of(name)
    with closing(traces.load_tiny(checkpoint, platform_name, graphs=False, **options)) as model:
        stages, hidden, logits = model.conversations.stages, [], []

        def watch(owner, name, seen):
            call = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda x, *rest: seen.append(x[0]) or call(x, *rest))

        watch(stages.frame._temporal, "text_head", hidden)
        watch(stages.scheduler.platform, "sample", logits)
        await traces.replay(model, name)

    def close(actual, expected, tolerance):
        actual = np.stack([each.cpu().numpy() for each in actual])
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)

    expected = arrays(name)
    close(hidden[: len(expected["hidden"])], expected["hidden"], 1e-4)
    for index, step in enumerate(RUNS[name]["logit_steps"]):
        text, *audio = logits[9 * step :][:9]
        close([text], expected["text_logits"][index][None], 2e-4)
        close(audio, expected["audio_logits"][index], 5e-4)


@everywhere
@every_run
async def test_in_a_batch_whose_sessions_come_and_go(tiny, place, name, monkeypatch):
    checkpoint, options = model_of(name)
    model = tiny(checkpoint, **options)
    steps = traces.record_steps(monkeypatch, model)
    other = replace(traces.settings_of(name), instructions=Instructions("Hi"), sampling=Sampling())

    async def after(step_count, call):
        while len(steps) < step_count:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await call()

    async def neighbours():
        for count in 9, 14, 20:
            await traces.talk(model, other, traces.frames_from(0, count))

    twins = (after(count, lambda: traces.replay(model, name)) for count in (4, 17))
    await asyncio.gather(neighbours(), *twins)
    greedy = {step[0].window for step in steps if not step[0].sampling.text.temperature}
    assert len(greedy) == 2
    for window in greedy:
        own = [step for step in steps if step[0].window is window]
        traces.assert_ids(name, own)
        assert max(size for _, _, size in own) == 3


@everywhere
@every_run
async def test_over_the_websocket_in_one_response(served, place, name):
    checkpoint, options = model_of(name)
    session, events = await traces.replay_served(served(checkpoint, **options), name)
    kinds = [each.type for each in events]
    assert kinds.count("response.created") == 1
    assert not {"response.done", "response.listen"}.intersection(kinds)
    assert session["capabilities"]["chunk_period_ms"] == 80 and "warnings" not in session


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["personaplex_wav", "personaplex_pt"])
async def test_the_prompt_is_the_authors_and_takes_one_prefill(tiny, name, monkeypatch):
    model = tiny("personaplex")
    stages, prompts = model.conversations.stages, []
    prefill, before = stages.prefill, model.usage().batches["prefill"].total()
    monkeypatch.setattr(stages, "prefill", lambda *args: prompts.append(args[0]) or prefill(*args))
    await traces.replay(model, name)
    (given,) = prompts
    assert stages.tokenizer.encode(prompt.tagged(RUNS[name]["role_text"])) == RUNS[name]["role_ids"]
    np.testing.assert_array_equal(given.columns, arrays(name)["columns"][: len(given.columns)])
    assert model.usage().batches["prefill"].total() == before + 1


@pytest.mark.cpu
async def test_callers_who_arrive_together_do_not_stall_a_call(tiny, monkeypatch):
    model, order = tiny("personaplex", max_sessions=8), []
    stages, settings = model.conversations.stages, traces.settings_of("personaplex_pt")
    call = await model.conversations.open(settings)
    for stage in stages.frame, stages._prefill:

        def noting(items, stage=stage, run=stage.run):
            if stage.name == "prefill" or any(each.heard_frames for each in items):
                order.append(stage.name)
            return run(items)

        monkeypatch.setattr(stage, "run", noting)
    await traces.exchange(call, traces.frames_from(0, 1))
    talking = asyncio.create_task(traces.exchange(call, traces.frames_from(0, 40)))
    callers = await asyncio.gather(*(model.conversations.open(settings) for _ in range(7)))
    await talking
    await asyncio.gather(*(each.close() for each in (call, *callers)))
    assert order.count("prefill") == 7 and ("prefill", "prefill") not in pairwise(order)


@everywhere
async def test_a_seed_decides_the_draws_whatever_the_batch(tiny, place):
    model, frames = tiny("moshi"), traces.frames_from(0, 6)

    async def sound(**sampling):
        settings = replace(traces.settings_of("moshi_plain"), sampling=Sampling(**sampling))
        return traces.sound_of(await traces.talk(model, settings, frames))

    alone = await sound(seed=1)
    again, other, unseeded = await asyncio.gather(sound(seed=1), sound(seed=2), sound())
    np.testing.assert_allclose(again, alone, atol=1e-4)
    assert np.abs(other - alone).max() > 0.01 and np.abs(unseeded - alone).max() > 0.01
    greedy = await sound(**traces.GREEDY)
    for one_sampled in {"temperature": 0}, {"talker_temperature": 0, "temperature": 2}:
        assert np.abs(await sound(seed=1, **one_sampled) - greedy).max() > 0.01
