"""Named API keys with quotas, and the client secrets that they make."""

import logging
import time

import openai
import pytest
from websockets.exceptions import InvalidStatus

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints import client_secrets
from omni_duplex.entrypoints.api_keys import read_api_keys
from omni_duplex.entrypoints.deployment import load_deployment
from tests.support.live import live_client, sdk_of
from tests.support.realtime import raw_client, sdk_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve
from tests.support.webrtc import webrtc_call

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

KEYS = ["name=acme,key=sk-acme,max_sessions=1", {"name": "zen", "key": "sk-zen"}, "sk-plain"]
SETTINGS = {"type": "realtime", "instructions": "Sell.", "audio": {"output": {"voice": "bright"}}}


@pytest.fixture(scope="module")
def served():
    with serve(ScriptedModel(max_sessions=8), api_key=KEYS) as served:
        yield served


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def make_secret(served, key="sk-zen", **fields):
    async with sdk_of(served, key) as sdk:
        made = await sdk.realtime.client_secrets.with_raw_response.create(**fields)
    return openai.types.realtime.ClientSecretCreateResponse.model_validate_json(made.text)


async def refusal_of(served, key, path="/v1/realtime/calls"):
    reply = served.http.post(path, headers=bearer(key))
    assert reply.status_code == 401
    return reply.json()["error"]["message"]


async def test_a_key_has_a_name_and_a_quota_that_its_secrets_share(served, caplog):
    caplog.set_level(logging.INFO, "omni_duplex")
    secret = await make_secret(served, "sk-acme")
    async with sdk_client(served, api_key="sk-acme"), sdk_client(served, api_key="sk-plain"):
        for key in "sk-acme", secret.value:
            async with raw_client(served, additional_headers=bearer(key)) as second:
                assert "1 sessions of the API key acme" in (await second.error())["message"]
        for name in "acme", "key-3":
            assert served.metric("omni_duplex_key_sessions_active", key=name) == 1
            assert f"API key {name}" in caplog.text
    async with sdk_client(served, api_key=secret.value):
        assert served.metric("omni_duplex_key_requests_total", key="acme") == 5
    assert "sk-" not in caplog.text + served.http.get("/metrics").text


async def test_a_key_cannot_reach_the_call_of_another(served):
    async with sdk_client(served, api_key="sk-zen") as client:
        call_id = client.log[0]["session"]["id"]
        path, other = f"/v1/realtime/calls/{call_id}/hangup", bearer("sk-plain")
        assert served.http.post(path, headers=other).status_code == 404
        async with raw_client(served, f"call_id={call_id}", additional_headers=other) as sideband:
            assert (await sideband.error())["code"] == "session_not_found"
        assert served.http.post(path, headers=bearer("sk-zen")).status_code == 200


async def test_a_secret_opens_sessions_with_its_settings_on_any_replica(served):
    secret = await make_secret(served, session=SETTINGS, expires_after={"seconds": 60})
    assert secret.value.startswith("ek_") and secret.session.instructions == "Sell."
    assert secret.expires_at == pytest.approx(time.time() + 60, abs=20)
    with serve(ScriptedModel(), api_key=KEYS[::-1]) as replica:
        async with webrtc_call(replica, secret.value) as call:
            assert call.log[0]["session"]["audio"]["output"]["voice"] == "bright"
        offered = ["realtime", f"openai-insecure-api-key.{secret.value}"]
        async with raw_client(replica, subprotocols=offered) as browser:
            assert (await browser.next("session.created"))["session"]["instructions"] == "Sell."
        async with live_client(replica, secret.value) as live:
            assert (await live.start(instructions="Obey."))["instructions"] == "Sell."
    with serve(ScriptedModel(), api_key="sk-plain") as without_its_key:
        assert "not one of this server's" in await refusal_of(without_its_key, secret.value)


async def test_what_a_secret_sets_stays_and_the_rest_can_change(served):
    secret = await make_secret(served, session=SETTINGS)
    async with sdk_client(served, api_key=secret.value) as client:
        assert "warnings" not in await client.update(**SETTINGS)
        session = await client.update(type="realtime", instructions="Obey.", max_output_tokens=2)
        assert (session["instructions"], session["max_output_tokens"]) == ("Sell.", 2)
        assert "session.instructions" in session["warnings"][0]["message"]
        await client.say("Hello", instructions="Obey.")
        (warning,) = (await client.next("response.done"))["response"]["warnings"]
        assert "response.instructions" in warning["message"]
    assert served.service.model.opened[-1].requests[0].settings.instructions.text == "Sell."


async def test_a_secret_is_good_for_nothing_else(served):
    secret = (await make_secret(served)).value
    for path in [
        *("realtime/client_secrets", "realtime/calls/x/hangup", "live/sessions/x/hangup"),
        *("audio/speech", "audio/transcriptions", "models", "audio/voices"),
        *("models/v1/realtime/calls", "realtime/calls/x/../../client_secrets"),
    ]:
        assert "only open a session" in await refusal_of(served, secret, f"/v1/{path}")
    with pytest.raises(InvalidStatus, match="401"):
        async with raw_client(served, "call_id=x", additional_headers=bearer(secret)):
            pass
    with pytest.raises(InvalidStatus, match="401"):
        async with live_client(served, secret, attach_to="x"):
            pass


@pytest.mark.parametrize("keys", [KEYS, None])
async def test_an_expired_or_altered_secret_is_refused(keys, monkeypatch):
    with serve(ScriptedModel(), api_key=keys) as served:
        secret = (await make_secret(served, expires_after={"seconds": 10})).value
        for at in range(len(client_secrets.PREFIX), len(secret), 7):
            altered = secret[:at] + "AB"[secret[at] == "A"] + secret[at + 1 :]
            assert "not one of this server's" in await refusal_of(served, altered)
        for altered in secret[:-1], secret + "0", secret.partition(".")[0]:
            await refusal_of(served, altered)
        async with sdk_client(served, api_key=secret) as client:
            later = type("Clock", (), {"time": lambda: time.time() + 10})
            monkeypatch.setattr(client_secrets, "time", later)
            assert "expired" in await refusal_of(served, secret)
            await client.say("A session outlives its secret.")
            await client.next("response.done")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"expires_after": {"seconds": 7201}}, "expires_after.seconds"),
        ({"session": {"type": "translation"}}, "session.type"),
        ({"session": {"audio": {"output": {"voice": "nobody"}}}}, "nobody"),
        ({"session": {"instructions": " ".join(map(str, range(9000)))}}, "sideband"),
    ],
)
async def test_a_secret_that_could_not_be_used_is_not_made(served, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        await make_secret(served, **fields)


def test_keys_come_from_flags_the_environment_or_a_deploy_file(tmp_path, monkeypatch):
    def keys(*sources):
        return [
            tuple(dict(each).values()) for each in read_api_keys(load_deployment(*sources).api_key)
        ]

    expected = [("acme", "sk-acme", 1), ("key-2", "0123", None)]
    file = tmp_path / "deploy.yaml"
    file.write_text("version: 1\napi_key:\n- {name: acme, key: sk-acme, max_sessions: 1}\n- 0123\n")
    assert keys(file) == keys(None, {"api_key": [KEYS[0], "0123"]}) == expected
    monkeypatch.setenv("OMNI_DUPLEX_API_KEY", f"{KEYS[0]}\r\n0123\r\n")
    assert keys() == expected
    for key in "a:b", "c2s=", "x,key=y", "has a space":
        assert keys(None, {"api_key": [key]}) == [("key-1", key, None)]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"api_key": ["name=a,key=hush", "name=a,key=hush2"]}, "two keys are named a"),
        ({"api_key": ["hush", "name=b,key=hush"]}, "key-1 and b are the same key"),
        ({"api_key": ["name=a,key=hush,max_sessions=0"]}, "max_sessions"),
        ({"api_key": ["name=a,key=hush,name=b,key=hush2"]}, "twice"),
        ({"api_key": ["name=a,key=hush,sessions=3"]}, "sessions"),
        ({"api_key": ["name=a"]}, "key: Field required"),
        ({"api_key": [""]}, "--api-key"),
        ({"api_key": []}, "empty"),
        ({"ice_server": ["turn:hush.example"]}, "USER:PASSWORD"),
        ({"ice_server": ["stun:a.example", "stun:b.example"]}, "at most one"),
        ({"public_address": "example.com"}, "--public-address"),
    ],
)
def test_a_bad_setting_is_named_and_no_key_is_printed(flags, named):
    with pytest.raises(SetupError, match=named) as raised:
        load_deployment(None, flags)
    assert "hush" not in str(raised.value)
