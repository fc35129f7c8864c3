"""Who may call: the API key, browser origins, and the routes that need neither."""

import openai
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.realtime import raw_client, sdk_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

KEY = "sk-test-key"
BEARER = {"Authorization": f"Bearer {KEY}"}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def served():
    with serve(ScriptedModel(sees_frames=True), api_key=KEY, allowed_origins=[FRIEND]) as served:
        yield served


@pytest.fixture(scope="module")
def http(served):
    return served.http


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer sk"}, {"Authorization": KEY}])
async def test_every_v1_route_needs_the_key(served, http, headers):
    for path in "models", "audio/voices", "audio/speech", "audio/transcriptions":
        for method in "GET", "POST":
            response = http.request(method, f"/v1/{path}", headers=headers)
            assert response.status_code == 401
            assert response.json()["error"]["code"] == "invalid_api_key"
    for path in "realtime", "audio/speech/stream":
        with pytest.raises(InvalidStatus, match="401"):
            await connect(f"{served.ws_url}/v1/{path}", additional_headers=headers, proxy=None)


async def test_the_sdk_gets_in_with_the_key(served):
    with openai.OpenAI(api_key=KEY, base_url=f"{served.url}/v1") as sdk:
        (entry,) = sdk.models.list().data
        assert sdk.models.retrieve(entry.id) == entry
    assert (entry.id, entry.capabilities["sees_frames"]) == ("scripted", True)
    assert entry.root == entry.id
    async with sdk_client(served, api_key=KEY) as client:
        assert client.log[0]["type"] == "session.created"


async def test_a_browser_sends_its_key_and_dialect_as_subprotocols(served):
    offered = [f"openai-insecure-api-key.{KEY}", "realtime", "openai-beta.realtime-v1"]
    async with raw_client(served, subprotocols=offered, origin=served.url) as client:
        assert client.socket.subprotocol == "realtime"
        assert "modalities" in (await client.next("session.created"))["session"]
    with pytest.raises(InvalidStatus, match="401"):
        async with raw_client(served, subprotocols=["realtime", "openai-insecure-api-key.wrong"]):
            pass


async def test_other_origins_are_refused_unless_allowed(served, http):
    for origin in "https://stranger.example", "null", "http://127.0.0.1:1":
        with pytest.raises(InvalidStatus, match="403"):
            async with raw_client(served, origin=origin, additional_headers=BEARER):
                pass
        assert http.post("/v1/audio/speech", headers=BEARER | {"Origin": origin}).status_code == 403
    async with raw_client(served, origin=FRIEND, additional_headers=BEARER) as client:
        await client.next("session.created")
    asking = {"Origin": FRIEND, "Access-Control-Request-Method": "POST"}
    preflight = http.options("/v1/audio/speech", headers=asking)
    assert preflight.headers["Access-Control-Allow-Origin"] == FRIEND


def test_health_metrics_and_the_playground_need_no_key(http):
    assert http.get("/health").json() == {"status": "ready"}
    assert "omni_duplex_sessions_active" in http.get("/metrics").text
    assert http.get("/").headers["Content-Type"].startswith("text/html")
    assert http.get("/nothing").json()["error"]["code"] == "not_found"
