"""The distributions that the Thinker and the Talker draw from, against the authors'."""

import pytest
import torch

from omni_duplex.core import settings
from omni_duplex.engine import sampling
from omni_duplex.models.minicpmo.stages import thinker
from omni_duplex.models.minicpmo.stages.talker import REPETITION_WINDOW
from tests.support import minicpmo as traces
from tests.support.minicpmo import arrays, close_to, record

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


@pytest.mark.parametrize("index", range(5))
def test_the_thinkers_two_draws(index, monkeypatch):
    stages, case = traces.tiny_model().conversations.stages, record("sampling")["thinker"][index]
    platform, stored, drawn_from = stages.scheduler.platform, arrays("sampling"), []

    def draw(scores, floor, temperature, keys):
        kept = scores if floor is None else scores.masked_fill(scores < floor, -torch.inf)
        drawn_from.append((kept / temperature).softmax(-1)[0])
        return scores.argmax(-1)

    monkeypatch.setattr(platform, "draw", draw)
    monkeypatch.setattr(thinker, "REPETITION_PENALTY", case["text_repetition_penalty"])
    monkeypatch.setattr(thinker, "TURN_LENGTH_PENALTY", case["length_penalty"])
    chosen = settings.Sampling(case["temperature"], case["top_k"], case["top_p"])
    history = case["history"][-case["text_repetition_window_size"] :]
    steps = [thinker.next_step(stages.tokens, chosen, history, 1, key=0)]
    operands = sampling.unpack_steps(torch.from_numpy(sampling.pack_steps(steps, 1)), 1, 128)
    penalty = sampling.unpack_factors(torch.from_numpy(sampling.pack_factors(steps, 1)))
    sampler = thinker.TwoDraws(platform, stages.tokens, stages.config.vocabulary)
    sampler(stored[f"thinker{index}.logits"].view(1, -1), operands._replace(penalty=penalty))
    close_to(drawn_from[0], stored[f"thinker{index}.first_probs"], 1e-6)
    close_to(drawn_from[1], stored[f"thinker{index}.second_probs"], 1e-6)


def test_the_listen_scale_acts_on_the_listen_token():
    tokens = traces.tiny_model().conversations.stages.tokens
    step = thinker.next_step(tokens, settings.Sampling(), [tokens.listen], 2.1, key=0)
    assert step.factors[tokens.listen] == pytest.approx((2, 2))


@pytest.mark.parametrize("mode", ["duplex", "ordinary"])
def test_the_talkers_draw(mode):
    talker, stored = (
        traces.tiny_model().conversations.stages.speech.talker.talker,
        arrays("sampling"),
    )
    case, yes = record("sampling")[f"talker_{mode}"], torch.tensor([True])
    table = torch.from_numpy(sampling.pack_steps([sampling.SamplingStep(case["temperature"])], 1))
    recent = torch.tensor([case["history"][-REPETITION_WINDOW:]])
    logits = next(
        each for key, each in stored.items() if key.startswith("talker") and "logits" in key
    )
    filters = yes if mode == "ordinary" else None
    scores = talker.score(
        logits.view(1, -1), sampling.unpack_steps(table, 1, 0), recent, yes, filters
    )
    close_to((scores[0] / case["temperature"]).softmax(-1), stored[f"talker_{mode}.probs"], 1e-6)


def test_text_is_encoded_as_the_authors_do_but_never_as_control_tokens():
    tokens, (*plain, controls) = (
        traces.tiny_model().conversations.stages.tokens,
        record("token_examples"),
    )
    assert [tokens.encode(each["text"]) for each in plain] == [each["ids"] for each in plain]
    for example in (*plain, controls):
        assert tokens.decode(example["ids"]) == example["decoded_without_special"]
    as_text = tokens.encode(controls["text"] + "<unk>\ud800")
    assert max(as_text) < tokens.id("<unk>")
    assert tokens.decode(as_text) == controls["text"] + "<unk>?"
