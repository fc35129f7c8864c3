"""Pipecat's OpenAI text-to-speech service on omni-duplex.

python examples/pipecat_tts.py "This text is cut short by the next one." "Hello!" -o heard.wav
"""

import asyncio
from argparse import Namespace

from caller import RATE_HZ, Caller, command_line
from pipecat.frames.frames import InterruptionFrame, TTSSpeakFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner
from pipecat_agent import Speaker


async def main(arguments: Namespace) -> None:
    url = arguments.url.replace("ws", "http", 1)
    # By default Pipecat gives up on a sentence after 3 s without audio, which a busy CPU can take.
    tts = OpenAITTSService(base_url=url, api_key=arguments.api_key, stop_frame_timeout_s=20)
    caller = Caller(arguments)
    worker = PipelineWorker(
        Pipeline([tts, Speaker(caller)]), params=PipelineParams(audio_out_sample_rate=RATE_HZ)
    )

    @worker.event_handler("on_pipeline_started")
    async def speak(*_) -> None:
        try:
            for index, text in enumerate(arguments.inputs):
                if index:
                    await worker.queue_frame(InterruptionFrame())
                    await asyncio.sleep(0.5)  # an interruption also drops what is queued beside it
                await worker.queue_frame(TTSSpeakFrame(text))
                await caller.await_answer()
        finally:
            await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    caller.save()


if __name__ == "__main__":
    asyncio.run(main(command_line(__doc__, "TEXT").parse_args()))
