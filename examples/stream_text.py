"""Speaks text while it still arrives on standard input.

echo "Hello there. How are you?" | python examples/stream_text.py -o hello.wav
some-llm | python examples/stream_text.py -o answer.wav
"""

import argparse
import codecs
import json
import os
import sys
import threading
import wave

from websockets.sync.client import ClientConnection, connect


def send_text(socket: ClientConnection) -> None:
    pieces = iter(lambda: os.read(sys.stdin.fileno(), 4096), b"")  # whatever has come so far
    for text in codecs.iterdecode(pieces, "utf-8-sig", "replace"):
        socket.send(json.dumps({"type": "input.text", "text": text}))
    socket.send(json.dumps({"type": "input.done"}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--url", default="ws://127.0.0.1:8000")
    parser.add_argument("-o", "--output", default="speech.wav")
    arguments = parser.parse_args()
    has_failed = False

    with (
        connect(f"{arguments.url}/v1/audio/speech/stream") as socket,
        wave.open(arguments.output, "wb") as file,
    ):
        file.setparams((1, 2, 24_000, 0, "NONE", ""))
        config = {"split_granularity": "sentence", "response_format": "pcm", "stream_audio": True}
        socket.send(json.dumps({"type": "session.config", **config}))
        threading.Thread(target=send_text, args=[socket], daemon=True).start()
        for frame in socket:
            if isinstance(frame, bytes):
                file.writeframes(frame)
                continue
            match json.loads(frame):
                case {"type": "audio.start", "sentence_text": text}:
                    print(text, file=sys.stderr)
                case {"type": "error", "message": message}:
                    print(f"error: {message}", file=sys.stderr)
                    has_failed = True
                case {"type": "session.done"}:
                    break
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
