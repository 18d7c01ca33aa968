"""What can go wrong, as distinct exceptions."""

from __future__ import annotations

from typing import cast

import grpc


class Error(Exception):
    """The base of every exception here. Its message names the cause and the way out."""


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

# What grpcio makes of a connection that breaks, at one point or another.
_BROKEN = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED}


def _is_refusal(call: grpc.Call) -> bool:
    return any(key == "tpud-refusal" for key, _ in call.trailing_metadata() or ())


def is_outage(failure: grpc.RpcError) -> bool:
    """Whether the same call may work once the daemon or the network is back."""
    call = cast(grpc.Call, failure)
    return call.code() in _BROKEN and not _is_refusal(call)


def translate(failure: grpc.RpcError) -> Error:
    call = cast(grpc.Call, failure)
    kind: type[Error]
    if call.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        kind = WaitTimedOut if _is_refusal(call) else Unavailable
    else:
        kind = Unavailable if is_outage(failure) else _BY_CODE.get(call.code(), Error)
    return kind(printable(call.details() or call.code().name))


def printable(text: str) -> str:
    """A message may quote other users, and ends up on a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
