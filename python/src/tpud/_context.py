"""Calls on one hosted lease, and the freeing of what Python has dropped."""

from __future__ import annotations

import collections
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tpud import _retry
from tpud._connection import Connection
from tpud._errors import LEASE_HAS_ENDED, Error, LeaseLost, NotFound
from tpud.v1.context_pb2 import DeleteResourcesRequest
from tpud.v1.topology_pb2 import ListPlatformsRequest

T = TypeVar("T")

# Dropped handles usually go with the next step. If none comes within this time, they go by themselves.
_SWEEP_AFTER_SECONDS = 0.1


class Context:
    def __init__(self, connection: Connection, lease_id: str, secret: str, check_lease: Callable[[], None]) -> None:
        self.stub = connection.contexts
        self.metadata = connection.metadata
        self._connection = connection
        self._lease_id = lease_id
        self._secret = secret
        self._check_lease = check_lease
        # Both are safe to use in `__del__`, which may run at any moment and in any thread.
        self._dropped: collections.deque[str] = collections.deque()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_sweep_due = False
        self._flushing = threading.Lock()
        threading.Thread(target=self._sweep, name="tpud sweeper", daemon=True).start()

    @functools.cached_property
    def platform(self) -> str:
        listed = self.retried(
            lambda: self._connection.topology.ListPlatforms(ListPlatformsRequest(), metadata=self.metadata)
        )
        return next(platform.name for platform in listed.platforms if platform.leased)

    def signed(self, request: Any) -> Any:
        request.lease_id, request.secret = self._lease_id, self._secret
        return request

    def call(self, method: Callable[..., T], request: Any) -> T:
        return self.retried(lambda: method(self.signed(request), metadata=self.metadata))

    def retried(self, attempt: Callable[[], T]) -> T:
        def while_held() -> T:
            self._check_lease()
            return attempt()

        try:
            return _retry.call(while_held, _retry.GRACE_SECONDS)
        except NotFound as error:
            # The holder's thread may not have heard yet.
            if error.reason in LEASE_HAS_ENDED:
                raise LeaseLost(*error.args, reason=error.reason) from None
            raise

    def drop(self, handle: str) -> None:
        self._dropped.append(handle)
        if not self._is_sweep_due:
            self._is_sweep_due = True
            self._wake.put(True)

    def take_dropped(self) -> list[str]:
        taken = []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(self._dropped.popleft())
        return taken

    def flush(self) -> None:
        with self._flushing:
            if handles := self.take_dropped():
                self.call(self.stub.DeleteResources, DeleteResourcesRequest(handles=handles))

    def close(self) -> None:
        self._wake.put(False)

    def _sweep(self) -> None:
        while self._wake.get():
            time.sleep(_SWEEP_AFTER_SECONDS)
            self._is_sweep_due = False
            # The end of the lease frees them in any case. A closed channel raises ValueError.
            with contextlib.suppress(Error, ValueError):
                self.flush()
