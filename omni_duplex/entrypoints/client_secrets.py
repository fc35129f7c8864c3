"""Client secrets: a session's settings and an expiry, signed with the API key that asked for them.

So any replica with that key can check one, and withdrawing the key withdraws its secrets.
"""

import base64
import hashlib
import hmac
import json
import secrets
import time
import zlib
from collections.abc import Mapping
from typing import Any

from omni_duplex.core.errors import Refused

PREFIX = "ek_1_"  # OpenAI's SDK for browsers insists on "ek_"; then the format's version
MAX_CHARACTERS = 7500  # proxies and WebSocket servers refuse a header line above 8 KB


def signing_key_of(api_key: str) -> bytes:
    """Slow on purpose: whoever holds a secret can test guesses of the key against it."""
    return hashlib.scrypt(api_key.encode(), salt=PREFIX.encode(), n=2**14, r=8, p=1)


def make_secret(signing_key: bytes, session: Mapping[str, Any], expires_at_s: int) -> str:
    claims = {"session": session, "expires_at_s": expires_at_s, "nonce": secrets.token_hex(4)}
    packed = zlib.compress(json.dumps(claims, ensure_ascii=False).encode())
    body = PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")
    secret = f"{body}.{_signature(signing_key, body)}"
    if len(secret) > MAX_CHARACTERS:
        raise Refused(
            "invalid_value",
            f"These settings make a secret of {len(secret)} characters, and a header holds "
            f"{MAX_CHARACTERS}. Let your server make the call, or send them over a sideband.",
            "session",
        )
    return secret


def read_secret(signing_key: bytes, secret: str) -> dict[str, Any] | None:
    """The session's settings, or None unless this key signed them."""
    body, _, signature = secret.rpartition(".")
    if not (secret.isascii() and hmac.compare_digest(signature, _signature(signing_key, body))):
        return None
    packed = base64.urlsafe_b64decode(body.removeprefix(PREFIX) + "==")
    claims = json.loads(zlib.decompress(packed))
    if time.time() >= claims["expires_at_s"]:
        raise Refused("invalid_api_key", "The client secret has expired.")
    return dict(claims["session"])


def _signature(signing_key: bytes, body: str) -> str:
    return hmac.new(signing_key, body.encode(), "sha256").hexdigest()
