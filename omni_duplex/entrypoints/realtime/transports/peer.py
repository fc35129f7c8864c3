"""aiortc's peer connection, made fit for a server. All use of its private parts is here.

Left alone it would gather on every interface but loopback, send checks and multicast queries to
whatever an offer names, hold audio back by 80 ms (320 after a loss), and queue without bound.
"""

import ipaddress
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aioice import Candidate
from aioice.candidate import candidate_foundation, candidate_priority
from aioice.ice import get_host_addresses
from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCIceServer,
    RTCPeerConnection,
    RTCRtpSender,
    RTCSessionDescription,
)
from aiortc.rtp import RtpPacket
from aiortc.sdp import SessionDescription

from omni_duplex.core.errors import Refused
from omni_duplex.core.token_bucket import TokenBucket
from omni_duplex.entrypoints.ice_options import IceOptions

_MAX_OFFER_CHARACTERS = 32_000
_MAX_CANDIDATES = 32
_DATAGRAMS_PER_S, _DATAGRAMS_AT_ONCE = 400, 1000  # audio is 50 a second; the rest is for events
_CANDIDATE = re.compile(r"^a=(candidate:.*|end-of-candidates.*)\n?", re.MULTILINE)


def check_offer(offer: str) -> bool:
    """Whether it has a data channel, or `Refused`."""
    if len(offer) > _MAX_OFFER_CHARACTERS:
        raise bad_offer(f"it has more than {_MAX_OFFER_CHARACTERS} characters")
    try:
        media = SessionDescription.parse(offer).media
    except Exception:  # its parser raises whatever it meets
        raise bad_offer("it is not SDP") from None
    kinds = sorted(each.kind for each in media)
    if "video" in kinds:
        raise Refused("unsupported_feature", "This server does not support video tracks.", "sdp")
    if kinds not in (["audio"], ["application", "audio"]):
        raise bad_offer("it must have one audio track, and may have a data channel")
    if not any(c.mimeType.lower() == "audio/opus" for each in media for c in each.rtp.codecs):
        raise bad_offer("its audio track does not offer Opus")
    return "application" in kinds


def bad_offer(reason: str) -> Refused:
    return Refused("invalid_offer", f"The offer cannot be answered: {reason}.", "sdp")


class Peer:
    def __init__(
        self, ice: IceOptions, track: MediaStreamTrack, on_packet: Callable[[RtpPacket], None]
    ) -> None:
        servers = [RTCIceServer(each.url, each.username, each.password) for each in ice.servers]
        self.connection = RTCPeerConnection(RTCConfiguration(servers))
        self.last_heard_s = time.monotonic()
        self._ice = ice
        self._datagrams = TokenBucket(_DATAGRAMS_PER_S, _DATAGRAMS_AT_ONCE)
        self._audio = self.connection.addTransceiver(track)
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        self._audio.setCodecPreferences([each for each in codecs if each.name == "opus"])
        receiver: Any = self._audio.receiver
        receiver._RTCRtpReceiver__jitter_buffer = _PacketTap(on_packet)

    async def answer(self, offer: str, host: str) -> str:
        description = RTCSessionDescription(self._with_few_candidates(offer), "offer")
        try:
            await self.connection.setRemoteDescription(description)
            answer = await self.connection.createAnswer()
        except Exception as error:
            raise bad_offer(str(error) or "it is incomplete") from None
        users = filter(None, [self._audio.receiver, self.connection.sctp])
        for agent in {user.transport.transport._connection for user in users}:
            self._adapt(agent, _addresses_of(host))
        await self.connection.setLocalDescription(answer)
        return self.connection.localDescription.sdp

    def _with_few_candidates(self, offer: str) -> str:
        """A caller's address is learnt from its own checks. Only from behind a NAT, which is what
        the operator's ICE servers are for, does the server have to send first."""
        room = _MAX_CANDIDATES if self._ice.servers else 0

        def kept(line: re.Match[str]) -> str:
            nonlocal room
            if not room or ".local " in line[0] or line[1].startswith("end-"):
                return ""
            room -= 1
            return line[0]

        return _CANDIDATE.sub(kept, offer)

    def _adapt(self, agent: Any, addresses: list[str]) -> None:
        agent.get_component_candidates = partial(
            self._gather, agent.get_component_candidates, addresses
        )
        agent.data_received = partial(self._admit_datagram, agent.data_received)

    async def _gather(self, gather: Any, own: list[str], component: int, **_: object) -> Any:
        candidates: list[Candidate] = await gather(component, own)
        if not (public := self._ice.public_address):
            return candidates
        version = ipaddress.ip_address(public).version
        return candidates + [
            Candidate(
                foundation=candidate_foundation("srflx", "udp", each.host),
                component=component,
                transport="udp",
                priority=candidate_priority(component, "srflx"),
                host=public,
                port=each.port,
                type="srflx",
                related_address=each.host,
                related_port=each.port,
            )
            for each in candidates
            if each.type == "host" and ipaddress.ip_address(each.host).version == version
        ]

    def _admit_datagram(self, receive: Any, data: bytes, component: int) -> None:
        """A flood is lost as on a narrow link, and the data channel slows down by itself."""
        self.last_heard_s = time.monotonic()
        if self._datagrams.take(1, self.last_heard_s):
            receive(data, component)


class _PacketTap:
    """In the place of aiortc's jitter buffer. It passes each packet on, and yields no frames."""

    def __init__(self, on_packet: Callable[[RtpPacket], None]) -> None:
        self._on_packet = on_packet

    def add(self, packet: RtpPacket, **_: object) -> tuple[bool, list[object]]:
        self._on_packet(packet)
        return False, []


def _addresses_of(host: str) -> list[str]:
    address = ipaddress.ip_address(host)
    if not address.is_unspecified:
        return [host]
    return [*get_host_addresses(use_ipv4=True, use_ipv6=address.version == 6), "127.0.0.1"]
