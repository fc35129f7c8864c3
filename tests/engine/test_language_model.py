import asyncio
from contextlib import aclosing

import pytest
import torch
import transformers

from omni_duplex.core.errors import Exhausted, SetupError
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.language_model import LanguageModel, SamplingParams
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.platforms import select_platform
from tests.support.priority import urgent
from tests.support.replaying import ReplayingCpu

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def load(folder, **options):
    scheduler = Scheduler(select_platform("cpu", "float32"))
    return LanguageModel(folder, scheduler, **{"max_sessions": 3, "max_context": 256, **options})


async def generate(context, prompt, count, draw=None):
    tokens = []
    async with aclosing(context.generate(prompt, draw or SamplingParams(), urgent)) as stream:
        async for token in stream:
            tokens.append(token)
            if len(tokens) == count:
                break
    return tokens


async def generate_fresh(model, prompt, count, draw=None):
    context = model.open()
    try:
        return await generate(context, prompt, count, draw)
    finally:
        context.close()


async def check_against_transformers(folder, prompts, count):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = [
        reference.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None
        )[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    model = load(folder)
    assert [await generate_fresh(model, prompt, count) for prompt in prompts] == expected
    together = [generate_fresh(model, prompt, count) for prompt in prompts]
    assert await asyncio.gather(*together) == expected
    assert model.scheduler.batches["llm"][len(prompts)] > 0


def save_random(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains and biases start at values that would hide a mix-up
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    config = transformers.Qwen3Config(**TINY, head_dim=32)
    return save_random(tmp_path_factory.mktemp("qwen3"), config)


async def test_real_smollm2_equals_transformers_alone_and_batched():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["Hi", "The capital of France is", "Count with me: " + "one, two, three, " * 24]
    await check_against_transformers(folder, [tokenizer.encode(text) for text in texts], 10)


@pytest.mark.parametrize(
    "config",
    [
        transformers.Qwen3Config(**TINY, head_dim=32),
        transformers.Qwen2Config(**TINY, tie_word_embeddings=True),
        transformers.LlamaConfig(**TINY, rope_parameters=LLAMA3_ROPE),
    ],
    ids=lambda config: config.model_type,
)
async def test_random_models_equal_transformers_alone_and_batched(tmp_path, config):
    prompts = [[5], list(range(3, 40)), list(range(100, 290))]
    await check_against_transformers(save_random(tmp_path, config), prompts, 20)


async def test_a_later_turn_prefills_only_what_differs(qwen3, monkeypatch):
    model, requests = load(qwen3), []
    context, run = model.open(), model.stage.run
    first = list(range(3, 40))
    reply = await generate(context, first, 6)
    monkeypatch.setattr(model.stage, "run", lambda items: requests.extend(items) or run(items))
    second = [*first, *reply[:3], 7, 8]  # the reply was cut short
    answer = await generate(context, second, 4)
    assert (requests[0].cached_len, list(requests[0].tokens)) == (len(first) + 3, [7, 8])
    assert answer == await generate_fresh(model, second, 4)


@pytest.mark.parametrize(("source", "target"), [(130, 20), (20, 130)])
async def test_moved_tokens_attend_as_if_they_had_been_read_there(tmp_path, source, target):
    """With one layer, a token's keys and values depend on itself and its position alone."""
    config = transformers.Qwen3Config(**TINY | {"num_hidden_layers": 1}, head_dim=32)
    scheduler, count = Scheduler(ReplayingCpu("float32")), 1700  # more than one piece
    model = LanguageModel(save_random(tmp_path, config), scheduler, max_sessions=2)
    ids, pool = [index * 7 % 300 for index in range(count)], model.pool
    moved, read = pool.take(2048), pool.take(2048)
    for pages, start in (moved, source), (read, target):
        await model.stage.extend(scheduler, ExtendRequest(pages, 0, [1] * start + ids), urgent())
    scheduler.call_now(lambda: model.stage.move(moved, source, target, count))
    for half in pool.layers[0]:
        got, expected = (half.flatten(0, 1)[pool.slots(p, target, count)] for p in (moved, read))
        torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


async def test_a_seed_gives_the_same_reply_in_any_batch(qwen3):
    model = load(qwen3)
    draws = [SamplingParams(1.5, 40, 0.9, 1.1, seed) for seed in (1, 2)] + [
        SamplingParams(1.0, 0, 0.8, seed=1)
    ]
    alone = [await generate_fresh(model, [4, 5], 12, draw) for draw in draws]
    assert await asyncio.gather(*(generate_fresh(model, [4, 5], 12, d) for d in draws)) == alone
    assert alone[0] != alone[1]


async def test_a_full_pool_refuses_newcomers_while_the_admitted_reach_their_limit(qwen3):
    model = load(qwen3, max_sessions=2, max_context=40)
    contexts = [model.open(), model.open()]
    with pytest.raises(Exhausted):
        model.open()
    replies = await asyncio.gather(*(generate(each, [1] * 30, 99) for each in contexts))
    assert [len(reply) for reply in replies] == [11, 11]
    for context in contexts:
        context.close()
    assert model.pool.used_ratio == 0


async def test_dummy_weights_need_only_the_config(tmp_path):
    transformers.Qwen3Config(**TINY, head_dim=32).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"lacks the file .*model\.safetensors"):
        load(tmp_path)
    assert len(set(await generate_fresh(load(tmp_path, dummy=True), [1, 2], 8))) > 1


def test_the_pool_follows_free_memory(qwen3, monkeypatch):
    platform = select_platform("cpu", "float32")
    context_bytes = 256 * 2 * 2 * 2 * 32 * 4
    monkeypatch.setattr(platform, "free_memory_bytes", lambda: 5.5 * context_bytes)
    options = {"max_context": 256, "memory_fraction": 1}
    assert LanguageModel(qwen3, Scheduler(platform), **options).max_sessions == 5
    with pytest.raises(SetupError, match="Lower --max-context"):
        LanguageModel(qwen3, Scheduler(platform), **{**options, "memory_fraction": 0.1})
