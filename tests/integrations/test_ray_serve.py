"""Two real Ray nodes serve the tiny checkpoint. `make test-ray`.

Their GPU and NPU are only Ray's bookkeeping: every replica computes on the CPU. Ray listens on all
interfaces, so these tests run only in a network namespace that has nothing but loopback.
"""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.realtime import audio_of, raw_client

IS_ISOLATED = [name for _, name in socket.if_nameindex()] == ["lo"]
pytestmark = [
    pytest.mark.full_model,
    pytest.mark.cpu,
    pytest.mark.skipif(
        not (IS_ISOLATED and find_spec("ray")), reason="needs Ray and isolation: make test-ray"
    ),
]

ROOT = Path(__file__).parents[2]
KEY = "key-of-this-test"
ADDRESS, DASHBOARD = "127.0.0.1:8000", "http://127.0.0.1:8265"
HEAD, WORKER = "127.0.0.2", "127.0.0.3"  # Ray would swap 127.0.0.1 for an outward address
METRICS_PORTS = {HEAD: 8081, WORKER: 8082}
RAY_TOKEN = secrets.token_hex()
AS_OPERATOR = {"Authorization": f"Bearer {RAY_TOKEN}"}
ENVIRONMENT = {
    "PATH": os.defpath,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": RAY_TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
    "OMNI_DUPLEX_API_KEY": KEY,
}


async def eventually(find, timeout_s=240):
    deadline_s = time.monotonic() + timeout_s
    while not (found := await asyncio.to_thread(find)):
        assert time.monotonic() < deadline_s, "it did not happen in time"
        await asyncio.sleep(0.5)
    return found


def get(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, headers=AS_OPERATOR, trust_env=False, timeout=60)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        tiny = {"model": str(ROOT / "tests/fixtures/minicpmo-tiny"), "platform": "cpu"}
        (folder / "tiny.yaml").write_text(yaml.dump({"version": 1, "max_context": 2048, **tiny}))

    def deploy(self, *pools, **application):
        """The file that ships, with these arguments for its first applications."""
        config = yaml.safe_load((ROOT / "deploy/ray.yaml").read_text())
        config["proxy_location"] = "HeadOnly"  # the nodes share their ports
        config["http_options"]["host"] = "127.0.0.1"
        small = {"deploy_config": str(self.folder / "tiny.yaml"), "cpus": 1, "max_sessions": 8}
        config["applications"] = [
            each | application | {"args": each["args"] | small | pool}
            for each, pool in zip(config["applications"], pools, strict=False)
        ]
        url = f"{DASHBOARD}/api/serve/applications/"
        reply = httpx.put(url, json=config, headers=AS_OPERATOR, trust_env=False, timeout=180)
        assert reply.is_success, reply.text

    def replicas(self, name="cuda", state="RUNNING"):
        applications = get(f"{DASHBOARD}/api/serve/applications/").json()["applications"]
        application = applications.get(name, {"status": None, "deployments": {}})
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        deployments = application["deployments"].values()
        return {r["pid"]: r for d in deployments for r in d["replicas"] if r["state"] == state}

    async def running(self, count, name="cuda", without=()):
        def find():
            found = self.replicas(name)
            return len(found) == count and found.keys().isdisjoint(without) and found

        return await eventually(find)

    async def replace(self, count, pool):
        old = self.replicas()
        self.deploy(pool)
        return await self.running(count, without=old)

    def pid_serving(self, client):
        """Of the replica whose log has this session."""
        opened = f"{client.log[0]['session']['id']}: opened"
        logs = self.folder.glob("session_latest/logs/worker-*.err")
        (log,) = (each for each in logs if opened in each.read_text())
        return int(log.stem.rpartition("-")[2])


@pytest.fixture(scope="module")
def cluster():
    # Not under tmp_path, which is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as nodes:
        # Without this file Ray asks cloud metadata services where it runs, statistics or not.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = ENVIRONMENT | {"HOME": folder}

        def start(ip, *words):
            command = [Path(sys.executable).with_name("ray"), "start", "--block", *words]
            command += ["--disable-usage-stats", f"--node-ip-address={ip}", "--num-cpus=2"]
            command += [
                "--object-store-memory=100000000",
                f"--metrics-export-port={METRICS_PORTS[ip]}",
            ]
            node = nodes.enter_context(subprocess.Popen(command, env=environment))
            nodes.callback(node.terminate)
            return node

        head = ["--head", f"--temp-dir={folder}", "--num-gpus=1", '--resources={"card": 1}']
        head += ["--min-worker-port=11000", "--max-worker-port=11999", "--dashboard-host=127.0.0.1"]
        node = start(HEAD, *head)
        asyncio.run(eventually(lambda: get(f"{DASHBOARD}/api/version") or node.poll() is not None))
        assert node.poll() is None, "the head node did not start"
        worker = [f"--address={HEAD}:6379", '--resources={"NPU": 1, "card": 1}']
        worker += ["--min-worker-port=12000", "--max-worker-port=12999"]
        start(WORKER, *worker, "--dashboard-agent-listen-port=0")
        asyncio.run(eventually(lambda: get(f"http://{WORKER}:{METRICS_PORTS[WORKER]}/metrics")))
        yield Cluster(Path(folder))


def connect(prefix="", query="duplex=1", key=KEY, **headers):
    served = SimpleNamespace(ws_url=f"ws://{ADDRESS}{prefix}")
    headers["Authorization"] = f"Bearer {key}"
    return raw_client(served, query, additional_headers=headers, open_timeout=120)


@asynccontextmanager
async def session(prefix="", **headers):
    async with connect(prefix, **headers) as client:
        await client.next("session.created")
        yield client


async def speaks(client):
    await client.say("Hello", max_output_tokens=4)
    events = await client.until("response.done")
    return events[-1]["response"]["status"] != "failed" and bool(audio_of(events))


def exported(name):
    """A series of Ray's own exporters, by application."""
    pages = (get(f"http://{ip}:{port}/metrics") for ip, port in METRICS_PORTS.items())
    families = (f for page in pages if page for f in text_string_to_metric_families(page.text))
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {sample.labels["application"]: sample.value for sample in samples}


async def test_a_gpu_pool_and_an_npu_pool_share_an_address_and_keep_their_guards(cluster):
    one = {"min_replicas": 1, "max_replicas": 1, "max_sessions": 2}
    cluster.deploy(one, one)
    (gpu,), (npu,) = [(await cluster.running(1, name)).values() for name in ("cuda", "npu")]
    assert gpu["node_id"] != npu["node_id"]

    async with session() as first, session() as second, session("/npu") as third:
        pids = [cluster.pid_serving(each) for each in (first, second, third)]
        assert pids == [gpu["pid"], gpu["pid"], npu["pid"]]
        async with connect() as one_too_many:
            assert (await one_too_many.error())["code"] == "resource_exhausted"
        assert await speaks(first) and await speaks(third)
        await eventually(
            lambda: exported("ray_omni_duplex_sessions_active") == {"cuda": 2, "npu": 1}
        )
        await eventually(lambda: exported("ray_omni_duplex_first_audio_seconds_count").get("npu"))

    for prefix in ("", "/npu"):
        url = f"http://{ADDRESS}{prefix}"
        assert [get(url + path).status_code for path in ("/health", "/v1/models")] == [200, 401]
        with pytest.raises(InvalidStatus, match="401"):
            async with connect(prefix, key="wrong"):
                pass
        async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
            body = {"model": "tts-1", "voice": "alloy", "input": "Hi.", "max_new_tokens": 10}
            headers = {"Authorization": f"Bearer {KEY}"}
            reply = await http.post(f"{url}/v1/audio/speech", json=body, headers=headers)
        assert (reply.status_code, reply.headers["content-type"]) == (200, "audio/mpeg")


async def test_sessions_spread_and_a_killed_replica_ends_only_its_own(cluster):
    replicas = await cluster.replace(2, {"resource": "card", "min_replicas": 2, "max_replicas": 2})
    assert len({each["node_id"] for each in replicas.values()}) == 2
    victim, survivor = replicas
    async with AsyncExitStack() as stack:
        clients = {victim: [], survivor: []}
        for _ in range(6):
            client = await stack.enter_async_context(session())
            clients[cluster.pid_serving(client)].append(client)
        assert min(map(len, clients.values())) >= 2

        os.kill(victim, signal.SIGKILL)
        for client in clients[victim]:
            with pytest.raises(ConnectionClosed):
                await client.next("session.closed")
        for _ in range(3):
            assert await speaks(await stack.enter_async_context(session()))
        assert survivor in await cluster.running(2, without=[victim])
        assert all([await speaks(client) for client in clients[survivor]])


async def test_live_sessions_add_a_replica_and_their_end_removes_it(cluster):
    delays = {"upscale_delay_s": 0, "downscale_delay_s": 0}
    pool = {"resource": "card", "min_replicas": 1, "max_replicas": 2, "max_sessions": 3, **delays}
    (first,) = await cluster.replace(1, pool)
    async with session(), session(), session():
        await cluster.running(2)
        for _ in range(20):  # the proxy learns of the new replica a little later
            async with connect() as newcomer:
                if (await newcomer.receive())["type"] == "session.created":
                    break
            await asyncio.sleep(1)
        assert cluster.pid_serving(newcomer) != first
    await cluster.running(1)


async def test_an_update_lets_a_session_go_on_and_sends_new_ones_elsewhere(cluster):
    pool = {"resource": "card", "min_replicas": 1, "max_replicas": 1, "max_sessions": 4}
    (old,) = await cluster.replace(1, pool)
    async with session() as before:
        (new,) = await cluster.replace(1, pool | {"max_sessions": 5, "surge_percent": 100})
        async with session() as after:
            assert (cluster.pid_serving(before), cluster.pid_serving(after)) == (old, new)
        assert await speaks(before)
        assert old in cluster.replicas(state="STOPPING")
    await eventually(lambda: not cluster.replicas(state="STOPPING"), timeout_s=60)


async def test_resume_finds_its_replica_by_rays_session_header(cluster):
    router = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
    sticky = [{"name": "Replica", "request_router_config": {"request_router_class": router}}]
    pool = {"resource": "card", "min_replicas": 2, "max_replicas": 2, "max_sessions": 12}
    cluster.deploy(pool, name="sticky", deployments=sticky)  # a proxy keeps an app's first router
    await cluster.running(2, "sticky")
    for call in range(10):  # by chance alone, all would find it once in a thousand runs
        header = {"x-session-id": f"call-{call}"}
        async with session(**header) as client:
            created = client.log[0]
            client.socket.transport.abort()
        async with connect(query="duplex=1&autostart=0", **header) as client:
            await client.send(
                "session.resume",
                session_id=created["session"]["id"],
                resume_token=created["resume_token"],
                last_received_server_event_seq=created["server_event_seq"],
            )
            await client.next("session.resumed")
