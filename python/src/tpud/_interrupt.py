"""Lets asyncio call off a call that blocks on another thread, as Ctrl-C would on the main one."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator


class Interrupted(BaseException):
    """Raised in the thread whose call has been called off."""


class Interrupt:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_fired = False
        self._cancel: Callable[[], object] | None = None

    def fire(self) -> None:
        with self._lock:
            self._has_fired = True
            if self._cancel is not None:
                self._cancel()

    @contextlib.contextmanager
    def calling(self, cancel: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._cancel = cancel
            if self._has_fired:
                cancel()
        try:
            yield
        finally:
            with self._lock:
                self._cancel = None
            if self._has_fired:
                raise Interrupted


current: contextvars.ContextVar[Interrupt] = contextvars.ContextVar("interrupt")


def by(cancel: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Around a wait that `cancel`, which must not block, brings to an end."""
    return current.get(Interrupt()).calling(cancel)
