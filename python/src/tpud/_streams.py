"""Follows a stream through outages."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from tpud import _interrupt, _retry
from tpud._errors import is_outage, translate


def follow(start: Callable[[], Any]) -> Iterator[Any]:
    """Calls `start` again after an outage of up to 30 s, unless the daemon has never been heard."""
    backoff, patience = _retry.Backoff(), 0.0
    while True:
        stream = start()
        try:
            while True:
                with _interrupt.by(stream.cancel):
                    message = next(stream, None)
                if message is None:
                    break
                backoff, patience = _retry.Backoff(), _retry.GRACE_SECONDS
                yield message
        except grpc.RpcError as failure:
            if not is_outage(failure) or backoff.has_failed_for(patience):
                raise translate(failure) from None
        finally:
            stream.cancel()
        time.sleep(backoff.next_pause())
