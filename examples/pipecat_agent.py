"""A Pipecat voice agent on omni-duplex.

python examples/pipecat_agent.py question.wav interruption.wav -o heard.wav [--live]
"""

import asyncio
from argparse import Namespace

from caller import INSTRUCTIONS, RATE_HZ, Caller, command_line
from pipecat.frames.frames import InputAudioRawFrame, LLMRunFrame, OutputAudioRawFrame, StartFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.realtime.events import SessionProperties
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMSettings
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner


class Speaker(BaseOutputTransport):
    """In a real agent this is `transport.output()`."""

    def __init__(self, caller: Caller) -> None:
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self._caller = caller

    async def start(self, frame: StartFrame) -> None:
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame: OutputAudioRawFrame) -> bool:
        await self._caller.hear(frame.audio)
        return True


async def weather(params: FunctionCallParams, city: str) -> None:
    """Today's weather in a city."""
    await params.result_callback(f"Rain in {city}")


def live_service(arguments: Namespace) -> OpenAILiveLLMService:
    backend = OpenAIResponsesLLMSettings(model="any", max_completion_tokens=arguments.max_tokens)
    return OpenAILiveLLMService(
        base_url=f"{arguments.url}/live/sessions",
        api_key=arguments.api_key,
        settings=OpenAILiveLLMService.Settings(system_instruction=INSTRUCTIONS),
        delegation=OpenAILiveLLMService.ResponsesDelegation(backend),
    )


def realtime_service(arguments: Namespace) -> OpenAIRealtimeLLMService:
    return OpenAIRealtimeLLMService(
        base_url=f"{arguments.url}/realtime",
        api_key=arguments.api_key,
        settings=OpenAIRealtimeLLMService.Settings(
            system_instruction=INSTRUCTIONS,
            session_properties=SessionProperties(max_output_tokens=arguments.max_tokens),
        ),
    )


async def main(arguments: Namespace) -> None:
    llm = (live_service if arguments.live else realtime_service)(arguments)
    caller = Caller(arguments)
    context = LLMContext(tools=[weather]) if arguments.live else LLMContext()
    user, assistant = LLMContextAggregatorPair(context)
    worker = PipelineWorker(
        Pipeline([user, llm, Speaker(caller), assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE_HZ, audio_out_sample_rate=RATE_HZ),
    )

    @assistant.event_handler("on_assistant_turn_stopped")
    async def show(_, message) -> None:
        print("assistant (interrupted):" if message.interrupted else "assistant:", message.content)

    @worker.event_handler("on_pipeline_started")
    async def call(*_) -> None:
        try:
            if arguments.live:
                await worker.queue_frame(LLMRunFrame())  # starts the session
            async for audio in caller.microphone():
                await worker.queue_frame(InputAudioRawFrame(audio, RATE_HZ, num_channels=1))
        finally:
            await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    caller.save()


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--live", action="store_true", help="use the Live API, with a tool")
    asyncio.run(main(parser.parse_args()))
