"""Checks of the cascade's real weights on an accelerator, real or emulated."""

import asyncio
from contextlib import aclosing, closing

import numpy as np
import torch
import transformers

from omni_duplex.audio.resample import resample
from omni_duplex.core.items import Message
from omni_duplex.core.model import ResponseRequest, SpeechRequest
from omni_duplex.core.outputs import Ended, Text
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.settings import Instructions, ReadAloud, Sampling, Settings, Transcription
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.language_model import LanguageModel, SamplingParams
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.cascade import SMALL_LLM
from tests.support.priority import background, urgent

# The last prompt crosses from one 128-token page into the next while its reply is decoded.
PROMPTS = ("The capital of France is", "Count with me: " + "one, two, three, " * 20)
REPLY_TOKENS = 6
# How far below float32's best logit a greedy choice may lie. bfloat16 steps by 1/8 at these logits.
MARGINS = {torch.float32: 0, torch.bfloat16: 0.5}


async def check_smollm2(platform):
    """Greedy replies, batched, against transformers' logits in float32."""
    folder = fetch(SMALL_LLM, ["*.json", "*.safetensors"])
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(list(PROMPTS)).input_ids
    with closing(Scheduler(platform)) as scheduler:
        model = LanguageModel(folder, scheduler, max_sessions=len(prompts), max_context=256)
        replies = await asyncio.gather(*(_reply(model.open(), prompt) for prompt in prompts))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
        shortfall = logits.amax(-1) - logits[range(len(reply)), reply]
        assert shortfall.max() <= MARGINS[platform.dtype], (reply, shortfall)


async def _reply(context, prompt):
    async with aclosing(context.generate(prompt, SamplingParams(), urgent)) as tokens:
        return [await anext(tokens) for _ in range(REPLY_TOKENS)]


async def check_cascade(platform_name, **options):
    """The cascade says a question, hears it and answers it."""
    options = ModelOptions(platform=platform_name, max_sessions=1, **options)
    with closing(load_model(options)) as model:
        request = SpeechRequest(
            ReadAloud("What is the capital of France?"), sampling=Sampling(seed=1)
        )
        chunks = model.text_to_speech.speak(request, background())
        speech = np.concatenate([chunk.samples async for chunk in chunks])
        speech = resample(speech, OUTPUT_RATE_HZ, model.speech_to_text.rate_hz)
        heard = (await model.speech_to_text.transcribe(speech, Transcription(), background())).text
        assert "capital of France" in heard

        greedy = Sampling(temperature=0)
        settings = Settings(
            Instructions("Be brief."), speaks=False, sampling=greedy, max_output_tokens=10
        )
        conversation, answer = await model.conversations.open(settings), ""
        conversation.respond(ResponseRequest("resp", settings, (Message("item", "user", heard),)))
        while not isinstance(output := await conversation.next_output(), Ended):
            answer += output.text if isinstance(output, Text) else ""
        await conversation.close()
        assert "Paris" in answer
