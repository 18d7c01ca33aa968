"""The client, for asyncio.

    async with tpud.aio.Client() as client, await client.acquire(chips=2, wait=60) as lease:
        ...

Each call runs the blocking client's own code on a thread. Cancelling one that waits for chips leaves no lease behind.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

import tpud
from tpud import _interrupt
from tpud.v1.lease_pb2 import AcquireResponse

P = ParamSpec("P")
T = TypeVar("T")


async def _on_a_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Not on asyncio's own few threads, which some waits for chips would fill."""
    interrupt = _interrupt.Interrupt()
    outcome = concurrent.futures.Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        _interrupt.current.set(interrupt)
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tpud call", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        interrupt.fire()
        # The call tidies up after itself, unless it had got its answer already.
        [result] = await asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)
        if undo is not None and not isinstance(result, BaseException):
            await _on_a_thread(functools.partial(undo, result))
        raise


def _call(method: Callable[Concatenate[tpud.Client, P], T]) -> Callable[Concatenate[Client, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _on_a_thread(lambda: method(self.blocking, *args, **kwargs))

    return call


def _stream(
    method: Callable[Concatenate[tpud.Client, P], Iterator[T]],
) -> Callable[Concatenate[Client, P], AsyncIterator[T]]:
    @functools.wraps(method)
    async def stream(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        messages = method(self.blocking, *args, **kwargs)
        while True:
            yield await _on_a_thread(lambda: next(messages))

    return stream


class Lease:
    """Has all that a `tpud.Lease` has, and is released without blocking."""

    def __init__(self, blocking: tpud.Lease) -> None:
        self.blocking = blocking

    def __getattr__(self, name: str) -> Any:
        return getattr(self.blocking, name)

    async def release(self) -> None:
        await _on_a_thread(self.blocking.release)

    async def __aenter__(self) -> Lease:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await _on_a_thread(lambda: self.blocking.__exit__(kind, error, trace))


class Client:
    """Has the calls of `tpud.Client`, with the same arguments. `on_notice` and `on_lost` run on other threads."""

    def __init__(
        self, address: str | None = None, *, identity: tpud.Identity | str | os.PathLike[str] | None = None
    ) -> None:
        self.blocking = tpud.Client(address, identity=identity)
        self.address = self.blocking.address

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def acquire(self, chips: int | None = None, **options: Any) -> Lease:
        return Lease(await _on_a_thread(lambda: self.blocking.acquire(chips, **options), tpud.Lease.release))

    async def reserve(self, chips: int | None = None, **options: Any) -> AcquireResponse:
        def undo(reply: AcquireResponse) -> None:
            if not options.get("request_id"):
                self.blocking.release(reply.lease.id, reply.secret)

        return await _on_a_thread(lambda: self.blocking.reserve(chips, **options), undo)

    close = _call(tpud.Client.close)
    topology = _call(tpud.Client.topology)
    devices = _call(tpud.Client.devices)
    export_topology = _call(tpud.Client.export_topology)
    inventory = _call(tpud.Client.inventory)
    fit = _call(tpud.Client.fit)
    leases = _call(tpud.Client.leases)
    lease = _call(tpud.Client.lease)
    renew = _call(tpud.Client.renew)
    release = _call(tpud.Client.release)
    cancel = _call(tpud.Client.cancel)
    revoke = _call(tpud.Client.revoke)
    cordon = _call(tpud.Client.cordon)
    uncordon = _call(tpud.Client.uncordon)
    history = _call(tpud.Client.history)
    usage = _call(tpud.Client.usage)
    problems = _call(tpud.Client.problems)
    watch = _stream(tpud.Client.watch)
    watch_leases = _stream(tpud.Client.watch_leases)
