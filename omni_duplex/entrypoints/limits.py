"""The bounds that keep one client from harming another. Each is a flag and a deploy-file key."""

from dataclasses import dataclass, field
from typing import Any

MIB = 1024 * 1024


def _limit(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    max_http_requests: int = _limit(64, "speech and transcription requests running or queued")
    max_speech_streams: int = _limit(256, "open sockets on /v1/audio/speech/stream")
    max_frame_bytes: int = _limit(21 * MIB, "one WebSocket message")
    max_upload_bytes: int = _limit(26 * MIB, "one HTTP request body")
    max_audio_s: float = _limit(1800, "decoded length of a file to transcribe")
    max_input_buffer_s: float = _limit(360, "uncommitted input audio of a session")
    max_speech_text_characters: int = _limit(262_144, "text that a speech stream holds unspoken")
    max_output_buffer_bytes: int = _limit(MIB, "unsent output at which a session pauses")
    max_socket_cpu_share: float = _limit(0.1, "share of a core that one socket's messages take")
    max_session_s: float = _limit(8 * 3600, "length of a realtime session")
    idle_timeout_s: float = _limit(300, "a realtime session with no traffic either way")
    speech_idle_timeout_s: float = _limit(30, "a speech stream with no traffic either way")
    configure_timeout_s: float = _limit(10, "wait for a socket's opening message")
    upload_timeout_s: float = _limit(60, "wait for a whole HTTP request body")
    send_timeout_s: float = _limit(30, "wait for a client that has stopped reading")
    resume_grace_s: float = _limit(30, "how long a dropped duplex=1 session can be resumed")
    drain_timeout_s: float = _limit(20, "how long responses may run on after SIGTERM")
    max_transcription_sessions: int = _limit(64, "realtime sessions that only transcribe")
    max_webrtc_calls: int = _limit(8, "sessions whose audio travels over WebRTC")
