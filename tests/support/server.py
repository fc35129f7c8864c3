"""Serves a loaded Model on a loopback port, from a thread of the test process."""

import asyncio
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import httpx
from prometheus_client.parser import text_string_to_metric_families

from omni_duplex.entrypoints.guards import Access
from omni_duplex.entrypoints.server import Server, listen
from omni_duplex.entrypoints.service import Service


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)


@dataclass
class Served:
    port: int
    service: Service
    server: Server
    loop: asyncio.AbstractEventLoop

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def ws_url(self):
        return f"ws://127.0.0.1:{self.port}"

    @cached_property
    def http(self):
        no_keepalive = httpx.Limits(max_keepalive_connections=0)
        return httpx.Client(base_url=self.url, trust_env=False, timeout=120, limits=no_keepalive)

    def metric(self, name, **labels):
        """One sample of /metrics, or 0 if it is not there yet."""
        text = self.http.get("/metrics").text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == name and sample.labels == labels:
                    return sample.value
        return 0

    def task_count(self):
        async def count():
            return len(asyncio.all_tasks())

        return asyncio.run_coroutine_threadsafe(count(), self.loop).result()


@contextmanager
def serve(model, limits=None, api_key=None, allowed_origins=(), ice=None, voices_dir=None):
    """Yield a `Served`. The server drains on exit; closing the model is left to the caller."""
    service = Service(model, limits, voices_dir)
    server = Server(service, Access(api_key, tuple(allowed_origins)), ice)
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run():
        with runner:
            runner.run(server.serve([listener]))

    with listen("127.0.0.1", 0) as listener:
        served = Served(listener.getsockname()[1], service, server, runner.get_loop())
        thread = threading.Thread(target=run, name="test-server", daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started, "the server did not start"
            yield served
        finally:
            server.should_exit = True
            thread.join(service.limits.drain_timeout_s + 20)
        assert not thread.is_alive(), "the server did not stop"
