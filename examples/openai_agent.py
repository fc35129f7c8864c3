"""A realtime agent of the OpenAI Agents SDK on omni-duplex.

python examples/openai_agent.py question.wav interruption.wav -o heard.wav
"""

import asyncio
import sys
from argparse import Namespace
from collections import deque

from agents import set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimePlaybackTracker, RealtimeRunner
from caller import INSTRUCTIONS, Caller, command_line, frames_of


async def main(arguments: Namespace) -> None:
    set_tracing_disabled(True)  # or traces go to OpenAI
    caller, tracker, unplayed = Caller(arguments), RealtimePlaybackTracker(), deque()
    runner = RealtimeRunner(
        RealtimeAgent(name="Assistant", instructions=INSTRUCTIONS),
        config={
            "tracing_disabled": True,
            "model_settings": {"max_output_tokens": arguments.max_tokens},
        },
    )
    server = {"url": f"{arguments.url}/realtime", "api_key": arguments.api_key}
    session = await runner.run(model_config={**server, "playback_tracker": tracker})
    history = []

    async def receive() -> None:
        async for event in session:
            match event.type:
                case "audio":
                    unplayed.extend((event, audio) for audio in frames_of(event.audio.data))
                case "audio_interrupted":
                    unplayed.clear()
                case "history_updated":
                    history[:] = event.history
                case "error":
                    print(f"ERROR: {event.error}", file=sys.stderr)

    async with session, asyncio.TaskGroup() as tasks:
        receiving = tasks.create_task(receive())
        async for audio in caller.microphone():
            await session.send_audio(audio)
            if unplayed:  # one frame out for each frame in, like a sound card
                event, audio = unplayed.popleft()
                tracker.on_play_bytes(event.item_id, event.content_index, audio)
                caller.record(audio)
        receiving.cancel()
    for item in history:
        print(f"{item.role}:", *(part.transcript for part in item.content))
    caller.save()


if __name__ == "__main__":
    asyncio.run(main(command_line(__doc__).parse_args()))
