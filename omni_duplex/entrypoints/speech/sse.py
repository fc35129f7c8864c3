"""Server-sent events, as OpenAI's audio routes send them."""

import json

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event(kind: str, **fields: object) -> bytes:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()
