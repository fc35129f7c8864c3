"""Where a WebRTC call's media may reach this server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

_SERVER = re.compile(
    r"stun:[\w.-]+(:\d{1,5})?"
    r"|turns?:(?P<login>(?P<user>[^:]+):(?P<password>.+)@)[\w.-]+(:\d{1,5})?(\?transport=(udp|tcp))?"
)


@dataclass(frozen=True)
class IceServer:
    url: str
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class IceOptions:
    # An IP address; an unspecified one means every interface, and None where the offer came to.
    host: str | None = None
    servers: tuple[IceServer, ...] = ()
    public_address: str | None = None


def read_ice_servers(urls: Sequence[str]) -> tuple[IceServer, ...]:
    servers = []
    for url in urls:
        if not (found := _SERVER.fullmatch(url)):
            raise ValueError("Use stun:HOST[:PORT] or turn[s]:USER:PASSWORD@HOST[:PORT]")
        login = [unquote(found[name]) for name in ("user", "password") if found[name]]
        servers.append(IceServer(url.replace(found["login"] or "", "", 1), *login))
    if len({server.url[:4] for server in servers}) < len(servers):
        raise ValueError("Name at most one STUN server and one TURN server")
    return tuple(servers)
