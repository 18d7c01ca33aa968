"""`Acquire` and `Release`, for leases that outlive the process that takes them."""

from __future__ import annotations

import contextlib
import secrets
import time
from typing import Any

import grpc

from tpud import _interrupt, _retry
from tpud._channel import ANSWER_SECONDS
from tpud._connection import Connection
from tpud._errors import Error, NotFound, is_outage, translate
from tpud.v1.lease_pb2 import AcquireRequest, AcquireResponse, ReleaseRequest

# Once the wait is over, a hosted lease's driver process may still take this long to start.
_START_SECONDS = 120.0
_LONGEST_DEADLINE_SECONDS = 1e8


def acquire(connection: Connection, request: AcquireRequest) -> AcquireResponse:
    """Rides out a restart, without losing its place in the queue or leasing twice."""
    # With the caller's own id the lease may be an earlier one, which a repeat of the call is to find.
    is_ours_to_undo = not request.request_id
    request.request_id = request.request_id or secrets.token_hex(16)
    try:
        return _acquire(connection, request)
    except (KeyboardInterrupt, _interrupt.Interrupted):
        if is_ours_to_undo:
            _undo(connection, request)
        raise


def _acquire(connection: Connection, request: AcquireRequest) -> AcquireResponse:
    wait_until = time.monotonic() + request.wait.ToNanoseconds() / 1e9
    backoff = _retry.Backoff()
    while True:
        left = max(0.0, wait_until - time.monotonic())
        deadline = min(left + (_START_SECONDS if request.hosted else ANSWER_SECONDS), _LONGEST_DEADLINE_SECONDS)
        call: Any = connection.leases.Acquire.future(request, deadline, connection.metadata)
        try:
            with _interrupt.by(call.cancel):
                reply: AcquireResponse = call.result()
            connection.has_been_answered = True
            return reply
        except grpc.RpcError as failure:
            # After an attempt whose outcome is unknown, to give up soon would be to leak a lease.
            patience = _retry.GRACE_SECONDS if connection.has_been_answered or left else 0.0
            may_wait_on = connection.has_been_answered and time.monotonic() < wait_until
            if not is_outage(failure):
                raise translate(failure) from None
            if backoff.has_failed_for(patience) and not may_wait_on:
                connection.check_identity()
                raise translate(failure) from None
        finally:
            call.cancel()
        time.sleep(backoff.next_pause())
        if request.HasField("wait"):
            # Never zero, which would mean not to queue.
            request.wait.FromMilliseconds(max(1, int((wait_until - time.monotonic()) * 1000)))


def _undo(connection: Connection, request: AcquireRequest) -> None:
    """Only a repeat of a request can show whether it has been granted."""
    request.ClearField("wait")
    with contextlib.suppress(Error):
        reply = connection.ask(connection.leases.Acquire, request)
        release(connection, ReleaseRequest(lease_id=reply.lease.id, secret=reply.secret))


def release(connection: Connection, request: ReleaseRequest) -> None:
    attempts = 0

    def attempt(*arguments: Any) -> None:
        nonlocal attempts
        attempts += 1
        connection.leases.Release(*arguments)

    try:
        connection.ask(attempt, request, _retry.GRACE_SECONDS if connection.has_been_answered else 0.0)
    except NotFound:
        # After a retry, it means that an earlier attempt got through.
        if attempts == 1:
            raise
