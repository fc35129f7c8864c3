"""Runs the language model's server as a child process, and starts it again if it dies."""

import atexit
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from omni_duplex.core.errors import SetupError

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 3600.0  # a first start downloads and compiles a large model
STOP_TIMEOUT_S = 15.0
POLL_S = 0.25
FIRST_RESTART_DELAY_S = 1.0
MAX_RESTART_DELAY_S = 60.0
# Waits on a pipe that only the server holds. If the server is killed, it kills the group $0.
_LIFELINE = ("/bin/sh", "-c", 'read nothing; kill -s KILL -- "-$0"')


class SupervisedChild:
    def __init__(self, command: Sequence[str], answers: Callable[[], bool]) -> None:
        """Start `command` and wait until `answers()`. Its output joins the server's own."""
        if answers():
            raise SetupError(
                "Something already answers at llm_url, so llm_command could not listen there. "
                "Stop it, choose another port, or leave llm_command out to use it as it is."
            )
        self._command = command
        self._stopped: subprocess.Popen[bytes] | None = None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="llm-child", daemon=True)
        try:
            self._process = self._spawn()
        except OSError as error:
            raise SetupError(
                f"llm_command could not start {command[0]!r}: {error.strerror}. For vLLM, install "
                "it with: pip install 'omni-duplex[vllm]'"
            ) from error
        atexit.register(self.close)
        try:
            self._wait_until(answers)
        except BaseException:
            self.close()
            raise
        self._watcher.start()

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        atexit.unregister(self.close)
        if self._watcher.is_alive():
            self._watcher.join()
        self._stop()

    def _spawn(self) -> subprocess.Popen[bytes]:
        # In a group of its own: Ctrl-C must not kill it while sessions drain, and its workers
        # have to end with it.
        process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, start_new_session=True)
        self._lifeline = subprocess.Popen(
            [*_LIFELINE, str(process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        logger.info("Started %s as process %d", self._command[0], process.pid)
        return process

    def _wait_until(self, answers: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while not answers():
            if (status := self._process.poll()) is not None:
                raise SetupError(
                    f"llm_command ended with status {status} before it served. See its output."
                )
            if time.monotonic() > deadline_s:
                raise SetupError(f"llm_command did not serve llm_url in {START_TIMEOUT_S:.0f} s.")
            time.sleep(POLL_S)

    def _watch(self) -> None:
        delay_s, started_s = FIRST_RESTART_DELAY_S, time.monotonic()
        while not self._closing.wait(POLL_S):
            if (status := self._process.poll()) is None:
                continue
            self._stop()
            if time.monotonic() - started_s > 10 * MAX_RESTART_DELAY_S:
                delay_s = FIRST_RESTART_DELAY_S
            logger.error("llm_command ended with status %d; restarting in %g s", status, delay_s)
            if self._closing.wait(delay_s):
                return
            delay_s, started_s = min(2 * delay_s, MAX_RESTART_DELAY_S), time.monotonic()
            try:
                self._process = self._spawn()
            except OSError as error:
                logger.error("llm_command could not start: %s", error)

    def _stop(self) -> None:
        """End the child's whole group: a worker left behind would keep the card's memory."""
        if self._process is self._stopped:  # its id may be another process's by now
            return
        self._stopped = self._process
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._lifeline.kill()
        self._lifeline.communicate()
        self._process.wait()
