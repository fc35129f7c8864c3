"""The only code that imports piper-tts, which is GPL. It runs as a script in its own process.

Each line in is a JSON list of texts; each line out is the list of their phonemes.
"""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what espeak-ng prints must not pass for a reply

    from piper import PiperConfig, PiperVoice

    config = PiperConfig.from_dict(json.loads(Path(sys.argv[1]).read_bytes()))
    voice = PiperVoice(session=None, config=config)

    def phonemes(text: str) -> list[str]:
        return [each for sentence in voice.phonemize(text) for each in (" ", *sentence)][1:]

    for line in sys.stdin:
        print(json.dumps([phonemes(text) for text in json.loads(line)]), file=replies, flush=True)


if __name__ == "__main__":
    main()
