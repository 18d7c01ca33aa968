"""What can go wrong, as distinct exceptions."""

from __future__ import annotations

from typing import cast

import grpc
from google.rpc import error_details_pb2, status_pb2


class Error(Exception):
    """The base of every exception here. Its message names the cause and the way out."""

    def __init__(self, *args: object, reason: str = "") -> None:
        super().__init__(*args)
        self.reason = reason
        """For programs to read, such as `NO_ROOM`. It is empty if the daemon had no part in the error."""


class InvalidRequest(Error, ValueError):
    """It can never work as asked."""


class Exhausted(Error):
    """A limit has been reached, such as a lease's memory."""


class NoRoom(Exhausted):
    """The chips are taken now, and the request was not to wait."""


class WaitTimedOut(Error, TimeoutError):
    """The chips did not come free in time."""


class NotFound(Error):
    """There is no such thing, or there is no longer."""


class PermissionDenied(Error):
    """The caller is known, and may not do this."""


class Unauthenticated(Error):
    """The daemon does not know the caller."""


class Unsupported(Error):
    """The platform or its library cannot do this."""


class Unavailable(Error, ConnectionError):
    """The daemon cannot be reached, or cannot serve just now."""


class LeaseLost(Error):
    """The lease ended without being released: preempted, revoked, or out of touch for too long."""


class TooLate(Error, RuntimeError):
    """This process has already chosen its devices."""


_BY_CODE: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.OUT_OF_RANGE: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Exhausted,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.UNIMPLEMENTED: Unsupported,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.ABORTED: LeaseLost,
}

_BY_REASON: dict[str, type[Error]] = {
    "NO_ROOM": NoRoom,
    "USER_CAP_REACHED": NoRoom,
    "WAIT_TIMED_OUT": WaitTimedOut,
    "DEADLINE_EXCEEDED": WaitTimedOut,
}

LEASE_HAS_ENDED = ("LEASE_ENDED", "REVOKED_BY_FORCE")
DAEMON_SILENT = "DAEMON_SILENT"

# What grpcio makes of a connection that breaks, at one point or another, or of one that nobody answers.
_BROKEN = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}


def _trailers(failure: grpc.RpcError) -> dict[str, str | bytes]:
    return {key: value for key, value in cast(grpc.Call, failure).trailing_metadata() or ()}


def is_outage(failure: grpc.RpcError) -> bool:
    """Whether the same call may work once the daemon or the network is back."""
    return cast(grpc.Call, failure).code() in _BROKEN and "tpud-refusal" not in _trailers(failure)


def reason_of(failure: grpc.RpcError) -> str:
    status = status_pb2.Status.FromString(cast(bytes, _trailers(failure).get("grpc-status-details-bin", b"")))
    info = error_details_pb2.ErrorInfo()
    if any(detail.Unpack(info) and info.domain == "tpud" for detail in status.details):
        return str(info.reason)
    is_overdue = cast(grpc.Call, failure).code() == grpc.StatusCode.DEADLINE_EXCEEDED and is_outage(failure)
    return DAEMON_SILENT if is_overdue else ""


def silent() -> Error:
    return Unavailable("the daemon is not answering; it may be stopped, or stuck on its disk", reason=DAEMON_SILENT)


def translate(failure: grpc.RpcError) -> Error:
    call = cast(grpc.Call, failure)
    reason = reason_of(failure)
    message = printable(call.details() or call.code().name)
    if reason == DAEMON_SILENT:
        return silent()
    if is_outage(failure):
        return Unavailable(message if reason else f"cannot reach the daemon: {message}", reason=reason)
    return _BY_REASON.get(reason, _BY_CODE.get(call.code(), Error))(message, reason=reason)


def printable(text: str) -> str:
    """A message may quote other users, and ends up on a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
