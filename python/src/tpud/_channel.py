"""Finding a daemon, and connecting to it."""

from __future__ import annotations

import codecs
import dataclasses
import errno
import ipaddress
import os
import socket
import ssl
import urllib.parse
from pathlib import Path

import grpc

from tpud._errors import InvalidRequest, Unauthenticated, Unavailable

DEFAULT_PORT = 8460
LOOPBACK = f"127.0.0.1:{DEFAULT_PORT}"
# How long the daemon has to answer a call that waits for nothing, or to accept a connection.
ANSWER_SECONDS = 8.0
# Best first: a Unix socket tells the daemon who we are.
_LOCAL_SOCKETS = ("/run/tpud/tpud.sock", "@tpud")

_NOBODY_THERE = (errno.ENOENT, errno.ECONNREFUSED, errno.ENETUNREACH, errno.EADDRNOTAVAIL)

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

        def read(name: str) -> bytes:
            try:
                return (path / name).read_bytes().removeprefix(codecs.BOM_UTF8)
            except OSError as error:
                raise InvalidRequest(f"cannot read the identity {path.absolute()}: {name}: {error.strerror}") from None

        has_certificate = (path / "client.pem").exists()
        return cls(
            ca=read("ca.pem"),
            certificate=read("client.pem") if has_certificate else None,
            key=read("client.key") if has_certificate else None,
            token=read("token").decode().strip() if (path / "token").exists() else None,
        )

    def as_texts(self) -> tuple[str, tuple[str, str] | None, str | None]:
        client = (self.certificate.decode(), self.key.decode()) if self.certificate and self.key else None
        return self.ca.decode(), client, self.token


def normalise(written: str) -> str:
    """As `unix:PATH`, `unix:@NAME` or `HOST:PORT`."""
    text = written.strip()
    if text.lower().startswith("unix:") and (path := text[len("unix:") :]):
        return "unix:" + path.removeprefix("//")
    if text.startswith(("/", ".", "@")):
        return "unix:" + text
    if "://" in text:
        url = text
    elif text.count(":") > 1 and "[" not in text and "/" not in text:
        # A bare IPv6 address.
        url = f"//[{text}]"
    else:
        url = f"//{text}"
    try:
        parts = urllib.parse.urlsplit(url)
        host, port = parts.hostname or "", parts.port or DEFAULT_PORT
    except ValueError:
        host, port = "", DEFAULT_PORT
    if not host or " " in host or text.endswith(":"):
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
    places: list[tuple[str, int, str | tuple[str, int]]]
    places = [(f"unix:{name}", socket.AF_UNIX, name.replace("@", "\0")) for name in _LOCAL_SOCKETS]
    places.append((LOOPBACK, socket.AF_INET, ("127.0.0.1", DEFAULT_PORT)))
    for address, family, target in places:
        with socket.socket(family) as probe:
            probe.settimeout(ANSWER_SECONDS)
            failure = probe.connect_ex(target)
        if failure == 0:
            return address
        # A daemon that is there and refuses us must not be reached another way.
        if failure not in _NOBODY_THERE:
            raise Unavailable(f"cannot reach a daemon at {address}: {os.strerror(failure)}")
    raise Unavailable("no daemon is running here; start its service or `tpud serve`, or give an address")


def check_tls(address: str, identity: Identity) -> None:
    """Raises if TLS with a daemon that is there cannot work. grpcio reports that as it does an outage."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        context = ssl.create_default_context(cadata=identity.ca.decode())
        # Since Python 3.13 it demands extensions that gRPC does not.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with socket.create_connection((host, int(port)), ANSWER_SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLEOFError:
        # It may just have stopped.
        pass
    except ssl.SSLError as error:
        raise Unauthenticated(
            f"TLS with the daemon at {address} failed: {error}; "
            "the identity must come from that daemon's credentials, "
            "and they must name this host (`tpud credentials --host`)"
        ) from None
    except OSError:
        pass


def connect(address: str, identity: Identity | None) -> grpc.Channel:
    """With an identity, TCP uses TLS. A Unix socket knows its caller, and takes none."""
    if address.startswith("unix:"):
        if identity is not None:
            raise InvalidRequest(
                f"an identity is for TCP, and on {address} you would act as your Unix user; "
                "give HOST:PORT as the address, or leave out the identity (TPUD_IDENTITY)"
            )
        name = address.removeprefix("unix:")
        target = "unix-abstract:" + name[1:] if name.startswith("@") else "unix:" + urllib.parse.quote(name)
        return grpc.insecure_channel(target, list((_OPTIONS | _UNIX_OPTIONS).items()))
    options = list((_OPTIONS | _TCP_OPTIONS).items())
    if identity is None:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(identity.ca, identity.key, identity.certificate)
    return grpc.secure_channel(address, credentials, options)


def metadata(identity: Identity | None) -> tuple[tuple[str, str], ...]:
    """Sent with each call. grpcio's call credentials would start a thread for each."""
    if identity is None or identity.token is None:
        return ()
    return (("authorization", f"Bearer {identity.token}"),)
