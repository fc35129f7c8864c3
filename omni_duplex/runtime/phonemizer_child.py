"""The only code that imports piper-tts, which is GPL. It runs as a script in its own process.

Each line in is a JSON pair of texts and their language; each line out lists their phonemes.
"""

import json
import os
import sys
from functools import cache
from pathlib import Path


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what espeak-ng prints must not pass for a reply

    from piper import PiperConfig, PiperVoice
    from piper.phonemize_espeak import EspeakPhonemizer

    if sys.argv[1]:
        config = PiperConfig.from_dict(json.loads(Path(sys.argv[1]).read_bytes()))
        voice = PiperVoice(session=None, config=config)
    espeak = cache(EspeakPhonemizer)

    def phonemes(text: str, language: str | None) -> list[str]:
        sentences = espeak().phonemize(language, text) if language else voice.phonemize(text)
        return [each for sentence in sentences for each in (" ", *sentence)][1:]

    for line in sys.stdin:
        texts, language = json.loads(line)
        print(json.dumps([phonemes(text, language) for text in texts]), file=replies, flush=True)


if __name__ == "__main__":
    main()
