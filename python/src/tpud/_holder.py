"""The thread that keeps a lease's stream open, and opens it again when it breaks."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from tpud import _retry
from tpud._channel import ANSWER_SECONDS
from tpud._connection import Connection
from tpud._errors import Error, LeaseLost, NotFound, Unavailable, is_outage, printable, silent, translate
from tpud.v1.lease_pb2 import (
    LEASE_STATE_ACTIVE,
    LEASE_STATE_RESERVED,
    HoldRequest,
    HoldResponse,
    Lease,
    Notice,
    ReleaseRequest,
)

T = TypeVar("T")

_RELEASE_SECONDS = 10.0
# How often a wait that is over, or nearly, asks whether the daemon is still there.
_PING_SECONDS = 1.0
# A wait that is longer than this is for ever.
_LONGEST_WAIT_SECONDS = 1e9


class Holder:
    def __init__(
        self,
        connection: Connection,
        request: HoldRequest,
        on_notice: Callable[[Notice | None], object] | None,
        on_lost: Callable[[LeaseLost], object] | None,
    ) -> None:
        self.lease = Lease()
        self.secret = ""
        self.failure: Error | None = None
        self._connection = connection
        self._request = request
        self._on_notice = on_notice
        self._on_lost = on_lost
        self._wait_until = time.monotonic() + min(request.wait.ToNanoseconds() / 1e9, _LONGEST_WAIT_SECONDS)
        self._is_silent = False
        self._settled = threading.Event()
        self._answered = threading.Event()
        self._released = threading.Event()
        self._pid = os.getpid()
        self._stream: Any = None
        self._backoff = _retry.Backoff()
        threading.Thread(target=self._run, name="tpud lease", daemon=True).start()

    def wait_until_granted(self) -> None:
        self._settled.wait(max(0.0, self._wait_left() - ANSWER_SECONDS))
        while not self._settled.wait(_PING_SECONDS):
            # A gang that is gathering and a driver that is starting have deadlines of their own.
            is_stuck = self._wait_left() < -_retry.GRACE_SECONDS and self.lease.state != LEASE_STATE_RESERVED
            if (is_stuck or self._connection.is_silent()) and not self._settled.is_set():
                self._is_silent = True
                raise silent()
        if self.failure is not None and not self.lease.fence:
            raise self.failure

    def stop_waiting(self) -> None:
        self._settled.set()

    def _wait_left(self) -> float:
        return self._wait_until - time.monotonic()

    def release(self) -> None:
        # A forked child that leaves the block must not end its parent's lease.
        if self._released.is_set() or os.getpid() != self._pid:
            return
        # A request that is on its way makes a lease, which only its first reply lets us release.
        self._answered.wait(_PING_SECONDS)
        self._released.set()
        request = ReleaseRequest(lease_id=self.lease.id, secret=self.secret, job_ended=True)
        try:
            # A daemon that cannot be told ends the lease by itself. A closed channel raises ValueError.
            with contextlib.suppress(NotFound, Unavailable, ValueError):
                # A local job's chips wait for this even after the lease has been lost.
                if self.lease.id and not self._is_silent and (self.failure is None or self._request.local_job):
                    self._connection.ask(self._connection.leases.Release, request, _RELEASE_SECONDS)
        finally:
            if self._stream is not None:
                self._stream.cancel()

    @property
    def is_released(self) -> bool:
        return self._released.is_set()

    def _run(self) -> None:
        try:
            failure = self._hold()
        except ValueError:
            # What grpcio raises for a channel that has been closed.
            failure = Unavailable("the client was closed")
        except Error as error:
            failure = error
        if not self.is_released:
            self.failure = LeaseLost(*failure.args, reason=failure.reason) if self.lease.fence else failure
        self._answered.set()
        self._settled.set()
        if isinstance(self.failure, LeaseLost) and self.lease.fence:
            _tell(self._on_lost, self.failure)

    def _hold(self) -> Error:
        while True:
            try:
                self._stream = self._connection.leases.Hold(self._request, metadata=self._connection.metadata)
                if self.is_released:
                    self._stream.cancel()
                for reply in self._stream:
                    self._heard(reply)
                    if reply.lease.HasField("ending"):
                        return LeaseLost(printable(reply.lease.ending.message), reason="LEASE_LOST")
            except grpc.RpcError as failure:
                error = translate(failure)
                is_crowded_out = self.lease.id and error.reason == "TOO_MANY_CALLS"
                if not (is_outage(failure) or is_crowded_out) or self._gives_up(error):
                    return error
            if self._released.wait(self._backoff.next_pause()):
                return LeaseLost("released")
            if self._request.HasField("wait"):
                # Never zero, which would mean not to queue.
                self._request.wait.FromMilliseconds(max(1, int(self._wait_left() * 1000)))

    def _gives_up(self, outage: Error) -> bool:
        if self.lease.fence:
            # However long the daemon is away, it gives a holder time to come back.
            return False
        if not outage.reason:
            self._connection.check_identity()
        had_no_effect = outage.reason == "NO_LEADER" and not self._backoff.has_failed()
        has_outlasted_a_restart = self._backoff.has_failed_for(ANSWER_SECONDS)
        if self._wait_left() <= 0:
            return had_no_effect or has_outlasted_a_restart
        # To wait for ever at a wrong address would be to hang.
        is_endless = self._wait_left() > _LONGEST_WAIT_SECONDS / 2
        return (
            is_endless and not self._connection.has_been_answered and self._backoff.has_failed_for(_retry.GRACE_SECONDS)
        )

    def _heard(self, reply: HoldResponse) -> None:
        earlier = self.lease
        self.lease, self.secret = reply.lease, reply.secret
        self._request.lease_id, self._request.secret = reply.lease.id, reply.secret
        self._backoff = _retry.Backoff()
        self._connection.has_been_answered = True
        self._answered.set()
        if reply.lease.state == LEASE_STATE_ACTIVE:
            self._settled.set()
            if reply.lease.notice.cause != earlier.notice.cause:
                _tell(self._on_notice, reply.lease.notice if reply.lease.HasField("notice") else None)


def _tell(callback: Callable[[T], object] | None, news: T) -> None:
    try:
        if callback is not None:
            callback(news)
    except Exception:
        # It must not cost the lease.
        logging.getLogger("tpud").exception("a lease's callback failed")
