"""Uploads a named voice."""

VOICES = "/v1/audio/voices"


def upload(served, name, clip=None, **fields):
    files = {"audio_sample": ("clip.wav", clip, "audio/wav")} if clip else None
    return served.http.post(VOICES, data={"name": name, "consent": "yes", **fields}, files=files)
