"""The cascade on a real vLLM, which it starts and supervises.

OMNI_DUPLEX_VLLM is the command that serves, from an environment of its own: `/envs/vllm/bin/vllm
serve`, or `/envs/vllm/bin/python -m vllm.entrypoints.openai.api_server --model`. The model's name
and its options are appended.
"""

import json
import os
import shlex

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.cascade import SMALL_LLM, speech
from tests.support.realtime import audio_of, sdk_client, transcript_of
from tests.support.server import serve, wait_until
from tests.support.upstream import TOOL_TEMPLATE, unused_port

COMMAND = shlex.split(os.environ.get("OMNI_DUPLEX_VLLM", ""))
LOOPBACK_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

pytestmark = [
    pytest.mark.full_model,
    pytest.mark.cpu,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not COMMAND, reason="OMNI_DUPLEX_VLLM names no vLLM"),
]


@pytest.fixture(scope="module")
def port():
    return unused_port()


@pytest.fixture(scope="module")
def served(port, tmp_path_factory):
    template = tmp_path_factory.mktemp("vllm") / "template.jinja"
    template.write_text(TOOL_TEMPLATE)
    flags = (
        f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 1024 --max-num-seqs 4 "
        "--enforce-eager --enable-auto-tool-choice --tool-call-parser hermes --chat-template"
    )
    command = (*COMMAND, SMALL_LLM, *flags.split(), str(template))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (LOOPBACK_ONLY | ON_A_CPU).items():
            patch.setenv(name, value)
        model = load_model(
            ModelOptions(llm_url=f"http://127.0.0.1:{port}", llm_command=command, max_sessions=32)
        )
    try:
        with serve(model) as served:
            yield served
    finally:
        model.close()


def vllm_metric(port, name):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(sample.value for sample in samples if sample.name == f"vllm:{name}")


async def test_a_spoken_question_is_answered(served):
    question = speech("What is the capital of France?", OUTPUT_RATE_HZ, pause_s=1)
    async with sdk_client(served) as client:
        await client.update(type="realtime", temperature=0, max_output_tokens=12)
        await client.append(encode_pcm(question, "pcm16"))
        events = await client.until("response.done")
    assert "Paris" in transcript_of(events)
    assert audio_of(events)
    assert events[-1]["response"]["usage"]["input_tokens"] > 0


async def test_a_seed_repeats_a_sampled_answer(served):
    answers = []
    for seed in (1, 1, 2):
        async with sdk_client(served) as client:
            await client.update(type="realtime", temperature=1.5, extra_body={"seed": seed})
            await client.say("Say something.", output_modalities=["text"], max_output_tokens=8)
            answers.append(transcript_of(await client.until("response.done")))
    assert answers[0] == answers[1] != answers[2]


async def test_barge_in_stops_the_upstream_request(served, port):
    interruption = encode_pcm(speech("Stop talking.", OUTPUT_RATE_HZ), "pcm16")
    before = vllm_metric(port, "generation_tokens_total")
    async with sdk_client(served) as client:
        await client.update(type="realtime", temperature=0, instructions="Write at length.")
        await client.say("Write a long story about a dragon, in five paragraphs.")
        await client.until("response.output_audio.delta")
        await client.append(interruption)
        assert (await client.next("response.done"))["response"]["status"] == "cancelled"
        wait_until(lambda: not vllm_metric(port, "num_requests_running"))
    assert vllm_metric(port, "generation_tokens_total") - before < 100


async def test_a_chosen_tool_is_called_and_its_result_answered(served):
    city = {"city": {"type": "string", "enum": ["Oslo"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    tool = {"type": "function", "name": "weather"}
    async with sdk_client(served) as client:
        tools = [tool | {"parameters": schema | {"additionalProperties": False}}]
        await client.update(type="realtime", temperature=0, tools=tools)
        await client.say("What is the weather in Oslo?", tool_choice=tool, max_output_tokens=80)
        call = (await client.next("response.done"))["response"]["output"][0]
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "Snow"}
        await client.send("conversation.item.create", item=output)
        await client.send(
            "response.create", response={"tool_choice": "none", "max_output_tokens": 12}
        )
        assert audio_of(await client.until("response.done"))
