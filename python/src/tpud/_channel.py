"""Finding a daemon, and connecting to it."""

from __future__ import annotations

import dataclasses
import ipaddress
import os
import socket
import urllib.parse
from pathlib import Path

import grpc

from tpud._errors import InvalidRequest, Unavailable

DEFAULT_PORT = 8460
# Best first: a Unix socket tells the daemon who we are.
_LOCAL_SOCKETS = ("/run/tpud/tpud.sock", "@tpud")

_OPTIONS: dict[str, int | str] = {
    "grpc.max_receive_message_length": 64 << 20,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # We retry by ourselves, and grpcio's retries would keep a copy of every upload.
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
}
# grpcio would send the socket's path as the authority, which the daemon's HTTP/2 refuses.
_UNIX_OPTIONS: dict[str, int | str] = {"grpc.default_authority": "localhost"}
# Notices a dead connection, and makes a new one, well within a lease's linger.
_TCP_OPTIONS: dict[str, int | str] = {
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.min_reconnect_backoff_ms": 3000,
}


@dataclasses.dataclass(frozen=True)
class Identity:
    """The authority that signed the daemon's certificate, with a client certificate, a token or both. All in PEM."""

    ca: bytes
    certificate: bytes | None = None
    key: bytes | None = dataclasses.field(default=None, repr=False)
    token: str | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Identity:
        """Reads a user's folder from `tpud credentials`."""
        path = Path(folder).expanduser()
        certificate, token = path / "client.pem", path / "token"
        return cls(
            ca=(path / "ca.pem").read_bytes(),
            certificate=certificate.read_bytes() if certificate.exists() else None,
            key=(path / "client.key").read_bytes() if certificate.exists() else None,
            token=token.read_text("utf-8-sig").strip() if token.exists() else None,
        )


def normalise(written: str) -> str:
    """As `unix:PATH`, `unix:@NAME` or `HOST:PORT`."""
    text = written.strip()
    if text.lower().startswith("unix:"):
        return "unix:" + text[5:].removeprefix("//")
    if text.startswith(("/", ".", "@")):
        return "unix:" + text
    try:
        bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
        parts = urllib.parse.urlsplit(text if "://" in text else f"//[{text}]" if bare_ipv6 else f"//{text}")
        host, port = parts.hostname or "", parts.port or DEFAULT_PORT
    except ValueError:
        host, port = "", DEFAULT_PORT
    if not host or " " in host:
        raise InvalidRequest(f"{written!r} is not an address; write HOST:PORT or unix:PATH")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_on_this_host(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return (
            address.startswith("unix:")
            or host in ("localhost", socket.gethostname())
            or ipaddress.ip_address(host).is_loopback
        )
    except ValueError:
        return False


def find_local() -> str:
    for name in _LOCAL_SOCKETS:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(name.replace("@", "\0")) == 0:
                return f"unix:{name}"
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", DEFAULT_PORT)) == 0:
            return f"127.0.0.1:{DEFAULT_PORT}"
    raise Unavailable("no daemon is running here; start one with `tpud serve`, or give an address")


def connect(address: str, identity: Identity | None) -> grpc.Channel:
    """With an identity, TCP uses TLS. A Unix socket needs none."""
    if address.startswith("unix:"):
        target = "unix-abstract:" + address[6:] if address[5:6] == "@" else "unix:" + urllib.parse.quote(address[5:])
        return grpc.insecure_channel(target, list((_OPTIONS | _UNIX_OPTIONS).items()))
    options = list((_OPTIONS | _TCP_OPTIONS).items())
    if identity is None:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(identity.ca, identity.key, identity.certificate)
    return grpc.secure_channel(address, credentials, options)


def metadata(address: str, identity: Identity | None) -> tuple[tuple[str, str], ...]:
    """Sent with each call. grpcio's call credentials would start a thread for each."""
    if identity is None or identity.token is None or address.startswith("unix:"):
        return ()
    return (("authorization", f"Bearer {identity.token}"),)
