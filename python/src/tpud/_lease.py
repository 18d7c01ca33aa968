"""A lease that is held for a block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tpud import _channel
from tpud._connection import Connection
from tpud._environment import Environment
from tpud._errors import InvalidRequest, LeaseLost, Unsupported
from tpud._holder import Holder
from tpud.v1 import common_pb2, context_pb2, lease_pb2, topology_pb2

if TYPE_CHECKING:
    import numpy.typing as npt

    from tpud._context import Context
    from tpud.arrays import Array, Executable, Typed


class Lease:
    """Chips that are ours until the block ends. Made by `Client.acquire`.

    Leaving the block raises `LeaseLost` if the lease ended within it, unless another exception is on its way.
    """

    def __init__(self, connection: Connection, holder: Holder) -> None:
        self._connection = connection
        self._holder = holder
        granted = holder.lease
        self.id: str = granted.id
        self.fence: int = granted.fence
        self.hosted: bool = granted.hosted
        self.simulated: bool = granted.simulated
        self.chips: Sequence[common_pb2.Chip] = list(granted.chips)
        self.ranks: Sequence[Environment] = [
            Environment(granted, rank, functools.partial(self._check_usable_here, rank.host_id))
            for rank in granted.ranks
        ]
        """The whole environment of each of the job's processes."""

    @property
    def env(self) -> Environment:
        """The environment of a job that is one process."""
        if not self.ranks:
            raise InvalidRequest(self._holder.lease.obstacle)
        if len(self.ranks) != 1:
            raise InvalidRequest(f"this lease's job has {len(self.ranks)} processes; each takes one of `ranks`")
        return self.ranks[0]

    @property
    def notice(self) -> lease_pb2.Notice | None:
        """A warning that the lease is about to be taken away."""
        lease = self._holder.lease
        return lease.notice if lease.HasField("notice") else None

    def check(self) -> None:
        """Raises `LeaseLost` if the lease has ended."""
        if self._holder.failure is not None:
            raise LeaseLost(*self._holder.failure.args, reason=self._holder.failure.reason)
        if self._holder.is_released:
            raise LeaseLost(f"lease {self.id} has been released")

    def release(self) -> None:
        self._holder.release()
        if "_context" in self.__dict__:
            self._context.close()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        self.release()
        if kind is None and self._holder.failure is not None:
            self.check()

    def use_in_jax(self) -> None:
        """Makes this hosted lease's devices JAX's default ones, for as long as it lasts. Needs `tpud-jax`."""
        self.check()
        if not self.hosted:
            raise InvalidRequest("a direct lease's chips are for this process to open; use `env.apply`")
        try:
            from tpud_jax import _backend, _native
        except ModuleNotFoundError as error:
            raise Unsupported(f"`use_in_jax` needs the package tpud-jax, from crates/plugin: {error}") from None
        connection = self._connection
        identity = connection.identity.as_texts() if connection.identity else None
        _backend.use(_native.attach(connection.address, identity, self.id, self._holder.secret))

    def jit(
        self,
        function: Callable[..., Any],
        *,
        ordinal: int = 0,
        donate_argnums: int | Sequence[int] = (),
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
    ) -> Callable[..., Any]:
        """As `jax.jit`, but it runs on this hosted lease's device, and its results stay there. Needs `tpud[jax]`."""
        from tpud._jit import Jitted

        return Jitted(
            self._context, function, len(self.chips) > 1, ordinal, donate_argnums, static_argnums, static_argnames
        )

    def put(self, value: npt.ArrayLike, ordinal: int = 0) -> Array:
        """Copies an array to a device of this hosted lease, with its dtype as it is. Needs `tpud[numpy]`."""
        from tpud.arrays import put

        return put(self._context, value, ordinal)

    def compile(self, program: str | bytes, parameters: Sequence[Typed], replicas: Sequence[int] = ()) -> Executable:
        """Compiles StableHLO that takes arrays like `parameters`, for any one device or for each of `replicas`."""
        from tpud.arrays import Executable

        return Executable(self._context, program, parameters, replicas)

    def resources(self) -> context_pb2.ListResourcesResponse:
        """What lives in this hosted lease, and its memory limit."""
        self._context.flush()
        return self._context.call(self._context.stub.ListResources, context_pb2.ListResourcesRequest())

    def memory_stats(self) -> Sequence[context_pb2.MemoryStats]:
        return self._context.call(self._context.stub.GetMemoryStats, context_pb2.GetMemoryStatsRequest()).devices

    @functools.cached_property
    def _context(self) -> Context:
        from tpud._context import Context

        return Context(self._connection, self.id, self._holder.secret, self.check)

    def _check_usable_here(self, host_id: int) -> None:
        self.check()
        if self.hosted:
            raise InvalidRequest(
                "a hosted lease's chips are open in the daemon; use `jit`, or acquire without `hosted`"
            )
        connection = self._connection
        local = connection.ask(connection.topology.GetHost, topology_pb2.GetHostRequest())
        if not _channel.is_on_this_host(connection.address) or local.host_id != host_id:
            raise InvalidRequest(
                "those chips are on another machine; acquire with `local=True` there, or with `hosted=True`"
            )

    def __repr__(self) -> str:
        return f"Lease(id={self.id!r}, fence={self.fence}, chips={[chip.id for chip in self.chips]})"
