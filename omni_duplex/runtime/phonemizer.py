"""Text to phonemes, by asking a child process."""

import contextlib
import json
import select
import subprocess
import sys
import threading
from pathlib import Path

_CHILD = Path(__file__).with_name("phonemizer_child.py")
_TIMEOUT_S = 60  # an answer takes a millisecond, but the first waits for the child's imports


class Phonemizer:
    """Safe to call from many threads. A child that dies or hangs is replaced."""

    def __init__(self, piper_config: Path | None = None) -> None:
        # -P: this folder must not come before the installed packages.
        self._command = [sys.executable, "-P", str(_CHILD), str(piper_config or "")]
        self._lock = threading.Lock()
        self._is_closed = False
        self._child = self._start()

    def phonemize(self, texts: list[str], language: str | None = None) -> list[list[str]]:
        """`language` is espeak-ng's name for one. Without it, the Piper voice's settings apply."""
        with self._lock:
            for _ in range(2):  # the child may have died before this request
                if reply := self._ask(json.dumps([texts, language]).encode() + b"\n"):
                    phonemes: list[list[str]] = json.loads(reply)
                    return phonemes
                self._stop()
                if self._is_closed:
                    raise RuntimeError("the phonemizer is closed")
                self._child = self._start()
        raise RuntimeError("the phonemizer died twice on one text")

    def close(self) -> None:
        """Also ends a request that is waiting for a hung child."""
        self._is_closed = True
        self._child.kill()
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # Its own session keeps Ctrl-C from it while responses drain. It ends when its input does.
        return subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def _ask(self, request: bytes) -> bytes:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies
        try:
            requests.write(request)
            requests.flush()
        except (BrokenPipeError, ValueError):  # the child is dead, or its pipe closed
            return b""
        answered = select.poll()
        answered.register(replies, select.POLLIN)
        return replies.readline() if answered.poll(_TIMEOUT_S * 1000) else b""
