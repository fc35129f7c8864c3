"""A LiveKit voice agent on omni-duplex, without a room.

python examples/livekit_agent.py question.wav interruption.wav -o heard.wav [--live]
"""

import asyncio
import sys
import time
from argparse import Namespace

from caller import INSTRUCTIONS, RATE_HZ, Caller, command_line, frames_of
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, utils
from livekit.agents.voice import io
from livekit.plugins import openai


class Microphone(io.AudioInput):
    """In a real agent the room is the microphone and the speaker."""

    def __init__(self) -> None:
        super().__init__(label="caller")
        self.frames: asyncio.Queue[bytes] = asyncio.Queue(50)

    async def __anext__(self) -> rtc.AudioFrame:
        audio = await self.frames.get()
        return rtc.AudioFrame(audio, RATE_HZ, 1, len(audio) // 2)


class Speaker(io.AudioOutput):
    def __init__(self, caller: Caller) -> None:
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="caller", capabilities=capabilities, sample_rate=RATE_HZ)
        self._caller = caller
        self._began_s: float | None = None

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        if self._began_s is None:
            self._began_s = self._caller.heard_s
            self.on_playback_started(created_at=time.time())
        for audio in frames_of(bytes(frame.data)):
            await self._caller.hear(audio)

    def flush(self) -> None:
        super().flush()
        asyncio.get_running_loop().call_later(0.1, self._finish, False)  # unless it is cleared

    def clear_buffer(self) -> None:
        self._finish(True)

    def _finish(self, interrupted: bool) -> None:
        if self._began_s is not None:
            played_s, self._began_s = self._caller.heard_s - self._began_s, None
            self.on_playback_finished(playback_position=played_s, interrupted=interrupted)


@function_tool
async def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}"


async def main(arguments: Namespace) -> None:
    caller, microphone = Caller(arguments), Microphone()
    async with utils.http_context.open():  # LiveKit's worker does this for a real agent
        server = {"base_url": arguments.url, "api_key": arguments.api_key}
        if arguments.live:
            backend = {"max_output_tokens": arguments.max_tokens}
            model = openai.realtime.GPTLiveModel(**server, responses_options=backend)
        else:
            model = openai.realtime.RealtimeModel(**server)
            model.update_options(max_response_output_tokens=arguments.max_tokens)
        session = AgentSession(
            llm=model,
            vad=None,  # the server detects the turns
            turn_handling={"turn_detection": "realtime_llm"},
            aec_warmup_duration=None,  # this caller has no echo, and may interrupt at once
        )
        session.on("error", lambda event: print(f"ERROR: {event.error}", file=sys.stderr))
        session.input.audio, session.output.audio = microphone, Speaker(caller)

        @session.on("conversation_item_added")
        def show(event) -> None:
            if (item := event.item).type == "message":
                print(f"{item.role}{' (interrupted)' * item.interrupted}: {item.text_content}")

        async with session:
            agent = Agent(instructions=INSTRUCTIONS, tools=[weather] if arguments.live else [])
            await session.start(agent, record=False)
            async for audio in caller.microphone():
                await microphone.frames.put(audio)
    caller.save()


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--live", action="store_true", help="use the Live API, with a tool")
    asyncio.run(main(parser.parse_args()))
