"""The thread that keeps a lease's stream open, and opens it again when it breaks."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from tpud import _retry
from tpud._connection import Connection
from tpud._errors import Error, Exhausted, LeaseLost, NoRoom, NotFound, Unavailable, is_outage, printable, translate
from tpud.v1.lease_pb2 import LEASE_STATE_ACTIVE, HoldRequest, HoldResponse, Lease, Notice, ReleaseRequest

T = TypeVar("T")

_RELEASE_SECONDS = 10.0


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
        self._connection, self._request, self._on_notice, self._on_lost = connection, request, on_notice, on_lost
        self._wait_until = time.monotonic() + request.wait.ToNanoseconds() / 1e9 if request.HasField("wait") else None
        self._settled = threading.Event()
        self._released = threading.Event()
        self._stream: Any = None
        self._backoff = _retry.Backoff()
        threading.Thread(target=self._run, name="tpud lease", daemon=True).start()

    def wait_until_granted(self) -> None:
        self._settled.wait()
        if self.failure is not None and not self.lease.fence:
            raise NoRoom(*self.failure.args) if isinstance(self.failure, Exhausted) else self.failure

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        request = ReleaseRequest(lease_id=self.lease.id, secret=self.secret, job_ended=True)
        leases, metadata = self._connection.leases, self._connection.metadata
        try:
            # A daemon that cannot be told ends the lease by itself. A closed channel raises ValueError.
            with contextlib.suppress(NotFound, Unavailable, ValueError):
                # A local job's chips wait for this even after the lease has been lost.
                if self.lease.id and (self.failure is None or self._request.local_job):
                    _retry.call(lambda: leases.Release(request, _RELEASE_SECONDS, metadata), _RELEASE_SECONDS)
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
        if not self.is_released:
            self.failure = LeaseLost(*failure.args) if self.lease.fence else failure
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
                        return LeaseLost(printable(reply.lease.ending.message))
            except grpc.RpcError as failure:
                if not is_outage(failure) or self._has_waited_enough():
                    return translate(failure)
            if self._released.wait(self._backoff.next_pause()):
                return LeaseLost("released")
            if self._wait_until is not None:
                # Never zero, which would mean not to queue.
                self._request.wait.FromMilliseconds(max(1, int((self._wait_until - time.monotonic()) * 1000)))

    def _has_waited_enough(self) -> bool:
        """However long the daemon is away, it gives a holder time to come back; so a holder never gives up."""
        if not self.lease.id:
            # It may be just a wrong address.
            return self._backoff.has_failed_for(2.0)
        is_spent = self._wait_until is None or time.monotonic() > self._wait_until
        return not self.lease.fence and is_spent and self._backoff.has_failed_for(_retry.GRACE_SECONDS)

    def _heard(self, reply: HoldResponse) -> None:
        earlier, self.lease, self.secret = self.lease, reply.lease, reply.secret
        self._request.lease_id, self._request.secret = reply.lease.id, reply.secret
        self._backoff = _retry.Backoff()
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
