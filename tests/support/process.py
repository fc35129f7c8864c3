"""`omni-duplex serve` in a process of its own, and packages installed beside the environment."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

COMMAND = (sys.executable, "-m", "omni_duplex")


@contextmanager
def server_process(words, command=COMMAND, **options):
    """Yields the URL once the server is ready. `options` are Popen's."""
    with port_and_process(words, command, **options) as (port, _):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def port_and_process(words, command=COMMAND, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*command, "serve", *map(str, words), "--port", str(port)]
    with subprocess.Popen(arguments, **options) as process:
        try:
            while not _is_ready(url):
                assert process.poll() is None, "the server ended before it was ready"
                time.sleep(0.5)
            yield port, process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def install(project, target):
    """Build the wheel of the folder `project`, which is written to, and unpack it in `target`."""
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, "-t", target, project])
