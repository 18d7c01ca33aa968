"""The entry point."""

from __future__ import annotations

import dataclasses
import datetime
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from tpud import _channel, _interrupt, _streams, _timed
from tpud._channel import Identity
from tpud._connection import Connection
from tpud._errors import InvalidRequest, LeaseLost
from tpud._holder import Holder
from tpud._lease import Lease
from tpud.v1 import inventory_pb2, lease_pb2, topology_pb2

# The most that a protobuf Duration holds.
_FOR_EVER_SECONDS = 315_576_000_000
# A broken TCP connection may be only the network. A broken Unix one is a dead process.
_TCP_LINGER_SECONDS = 30
_LARGEST_PAGE = 10_000
# In /proc/PID/stat, counting from 1.
_START_TIME_FIELD = 22


@dataclasses.dataclass(frozen=True)
class Device:
    """A logical core, with the attributes that `jax.experimental.mesh_utils` reads."""

    id: int
    process_index: int
    coords: tuple[int, int, int]
    core_on_chip: int
    device_kind: str
    platform: str
    simulated: bool


class Client:
    """A connection to a daemon, made again whenever it breaks. Threads may share it.

    `address` is `HOST:PORT` or `unix:PATH`; by default `TPUD_ADDRESS`, or else the daemon on this host.
    `identity` is for a daemon with credentials: a folder from `tpud credentials`, by default `TPUD_IDENTITY`.
    It goes only over TCP, so with one the daemon on this host is at 127.0.0.1:8460.
    """

    def __init__(
        self, address: str | None = None, *, identity: Identity | str | os.PathLike[str] | None = None
    ) -> None:
        address = address or os.environ.get("TPUD_ADDRESS")
        identity = identity or os.environ.get("TPUD_IDENTITY") or None
        if identity is not None and not isinstance(identity, Identity):
            identity = Identity.load(identity)
        self.address = _channel.normalise(address or (_channel.LOOPBACK if identity else _channel.find_local()))
        self._connection = Connection(self.address, identity)

    def close(self) -> None:
        self._connection.channel.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def topology(self, platform: str = "") -> topology_pb2.GetTopologyResponse:
        return self._connection.ask(
            self._connection.topology.GetTopology, topology_pb2.GetTopologyRequest(platform=platform)
        )

    def devices(self, platform: str = "") -> list[Device]:
        """Every device of the slice, by id."""
        topology = self.topology(platform)
        kind = topology.device_kind
        name = topology.platform if topology.flat else "tpu"
        return [
            Device(it.id, it.host_id, (it.chip.x, it.chip.y, it.chip.z), it.core_index, kind, name, topology.simulated)
            for it in topology.devices
        ]

    def export_topology(self, platform: str = "") -> bytes:
        """For `tf.tpu.experimental.Topology(serialized=...)`."""
        request = topology_pb2.ExportTopologyRequest(platform=platform)
        return self._connection.ask(self._connection.topology.ExportTopology, request).topology_proto

    def inventory(self, known_revision: int = 0) -> inventory_pb2.GetInventoryResponse:
        """Every chip's state, or just `unchanged` if it is still at `known_revision`."""
        request = inventory_pb2.GetInventoryRequest(known_revision=known_revision)
        return self._connection.ask(self._connection.inventory.GetInventory, request)

    def watch(self) -> Iterator[inventory_pb2.WatchInventoryResponse]:
        """A snapshot, and then each change. After an outage of up to 30 s it goes on with a new snapshot."""
        connection = self._connection
        request = inventory_pb2.WatchInventoryRequest()
        return _streams.follow(lambda: connection.inventory.WatchInventory(request, metadata=connection.metadata))

    def watch_leases(
        self, *, owner: str = "", labels: Mapping[str, str] | None = None, resume_token: str = ""
    ) -> Iterator[lease_pb2.WatchLeasesResponse]:
        """A snapshot, and then each grant, notice and end. After an outage of up to 30 s it goes on where it was, or
        else with a new snapshot."""
        connection = self._connection
        request = lease_pb2.WatchLeasesRequest(owner=owner, labels=labels, resume_token=resume_token)
        for message in _streams.follow(lambda: connection.leases.WatchLeases(request, metadata=connection.metadata)):
            request.resume_token = message.resume_token
            yield message

    def fit(
        self,
        chips: int | None = None,
        *,
        shape: str = "",
        chip_ids: Sequence[int] = (),
        ordinals: Sequence[int] = (),
        host_id: int | None = None,
    ) -> inventory_pb2.CheckFitResponse:
        """Whether this would be granted now, where, and if not, what blocks it."""
        request = inventory_pb2.CheckFitRequest(
            chips=chips, shape=shape, chip_ids=chip_ids, ordinals=ordinals, host_id=host_id
        )
        return self._connection.ask(self._connection.inventory.CheckFit, request)

    def leases(self, *, owner: str = "", labels: Mapping[str, str] | None = None) -> list[lease_pb2.Lease]:
        """Leases and waiters, oldest first."""
        request = lease_pb2.ListLeasesRequest(owner=owner, labels=labels)
        leases: list[lease_pb2.Lease] = []
        while True:
            page = self._connection.ask(self._connection.leases.ListLeases, request)
            leases += page.leases
            if not page.next_page_token:
                return leases
            request.page_token = page.next_page_token

    def acquire(
        self,
        chips: int | None = None,
        *,
        shape: str = "",
        chip_ids: Sequence[int] = (),
        ordinals: Sequence[int] = (),
        host_id: int | None = None,
        wait: float | None = None,
        hosted: bool = False,
        local: bool = False,
        per_chip: bool = False,
        preemptible: bool = False,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        owner: str = "",
        time_limit: float | None = None,
        priority: int = 0,
        linger: float | None = None,
        on_notice: Callable[[lease_pb2.Notice | None], object] | None = None,
        on_lost: Callable[[LeaseLost], object] | None = None,
    ) -> Lease:
        """Returns once the chips are ours. Use it in a `with`.

        Give one of `chips`, `shape`, `chip_ids` and `ordinals`. Without `wait` (seconds, or `math.inf`) it raises
        `NoRoom` if they are taken. `hosted` has the daemon open the chips, for `Lease.jit`; `local` asks for those of
        the daemon's own host. `linger` is how long the lease outlasts a broken connection: over TCP, 30 s by default.
        `time_limit` brings a notice that many seconds after the grant, and `priority` orders your own waiters.

        `on_notice` hears of a coming preemption or revocation, and gets `None` if that is withdrawn. `on_lost` hears
        when the lease has been taken away. Both are called on the lease's own thread, and should return soon.
        """
        if linger is None and not self.address.startswith("unix:"):
            linger = _TCP_LINGER_SECONDS
        request = lease_pb2.HoldRequest(
            chips=chips,
            shape=shape,
            chip_ids=chip_ids,
            ordinals=ordinals,
            host_id=host_id,
            wait=_duration("wait", wait),
            hosted=hosted,
            local_job=local,
            per_chip=per_chip,
            preemptible=preemptible,
            name=name,
            labels=labels,
            owner=owner,
            time_limit=_duration("time_limit", time_limit),
            priority=priority,
            linger=_duration("linger", linger),
            request_id=secrets.token_hex(16),
            process=_this_process() if local else None,
        )
        holder = Holder(self._connection, request, on_notice, on_lost)
        try:
            with _interrupt.by(holder.stop_waiting):
                holder.wait_until_granted()
            return Lease(self._connection, holder)
        except BaseException:
            holder.release()
            raise

    def reserve(
        self,
        chips: int | None = None,
        *,
        shape: str = "",
        chip_ids: Sequence[int] = (),
        ordinals: Sequence[int] = (),
        host_id: int | None = None,
        wait: float | None = None,
        ttl: float | None = None,
        until_released: bool = False,
        unattended: bool = False,
        hosted: bool = False,
        per_chip: bool = False,
        preemptible: bool = False,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        owner: str = "",
        time_limit: float | None = None,
        priority: int = 0,
        request_id: str = "",
    ) -> lease_pb2.AcquireResponse:
        """As `acquire`, for a lease that outlives this process. It lasts for `ttl` seconds (60) from each `renew` or,
        for an admin who says so, `until_released`. While it lives, the same `request_id` gives it again.

        With `until_released` and `unattended` it returns at once, and `watch_leases` tells of the grant.
        """
        request = lease_pb2.AcquireRequest(
            chips=chips,
            shape=shape,
            chip_ids=chip_ids,
            ordinals=ordinals,
            host_id=host_id,
            wait=_duration("wait", wait),
            ttl=_duration("ttl", ttl),
            until_released=until_released,
            unattended=unattended,
            hosted=hosted,
            per_chip=per_chip,
            preemptible=preemptible,
            name=name,
            labels=labels,
            owner=owner,
            time_limit=_duration("time_limit", time_limit),
            priority=priority,
            request_id=request_id,
        )
        return _timed.acquire(self._connection, request)

    def lease(self, lease_id: str, secret: str = "") -> lease_pb2.Lease:
        """One lease, with its `env` if the caller could release it."""
        request = lease_pb2.GetLeaseRequest(lease_id=lease_id, secret=secret)
        return self._connection.ask(self._connection.leases.GetLease, request).lease

    def renew(self, lease_id: str, secret: str = "", *, ttl: float | None = None) -> lease_pb2.RenewResponse:
        """Gives a lease from `reserve` its full time again, and returns any notice. Its owner needs no secret."""
        request = lease_pb2.RenewRequest(lease_id=lease_id, secret=secret, ttl=_duration("ttl", ttl))
        return self._connection.ask(self._connection.leases.Renew, request)

    def release(self, lease_id: str, secret: str = "", *, exit_status: int | None = None) -> None:
        """Ends a lease. `exit_status` is its job's, for the history."""
        request = lease_pb2.ReleaseRequest(lease_id=lease_id, secret=secret, exit_status=exit_status)
        _timed.release(self._connection, request)

    def cancel(self, lease_id: str, secret: str = "") -> None:
        """Ends a lease or a wait whose job is not wanted any more."""
        _timed.release(self._connection, lease_pb2.ReleaseRequest(lease_id=lease_id, secret=secret, cancel=True))

    def revoke(
        self, lease_id: str, reason: str = "", *, grace: float | None = None, force: bool = False
    ) -> lease_pb2.RevokeResponse:
        """Ends anyone's lease after `grace` seconds, by default the daemon's notice. For admins."""
        span = Duration() if grace == 0 else _duration("grace", grace)
        request = lease_pb2.RevokeRequest(lease_id=lease_id, reason=reason, grace=span, force=force)
        return self._connection.ask(self._connection.leases.Revoke, request)

    def cordon(self, chip_ids: Sequence[int] = (), *, host_ids: Sequence[int] = (), reason: str) -> list[int]:
        """Keeps chips from being granted, and returns their ids. For admins."""
        request = inventory_pb2.CordonRequest(chip_ids=chip_ids, host_ids=host_ids, reason=reason)
        return list(self._connection.ask(self._connection.inventory.Cordon, request).chip_ids)

    def uncordon(self, chip_ids: Sequence[int] = (), *, host_ids: Sequence[int] = ()) -> list[int]:
        request = inventory_pb2.UncordonRequest(chip_ids=chip_ids, host_ids=host_ids)
        return list(self._connection.ask(self._connection.inventory.Uncordon, request).chip_ids)

    def history(
        self,
        lease_id: str = "",
        *,
        owner: str = "",
        name: str = "",
        labels: Mapping[str, str] | None = None,
        chip_ids: Sequence[int] = (),
        since: datetime.datetime | datetime.timedelta | None = None,
        failed: bool = False,
        limit: int = 100,
    ) -> list[lease_pb2.PastLease]:
        """The leases that have ended, latest first. `since` is a time, or how long ago."""
        request = lease_pb2.ListHistoryRequest(
            lease_id=lease_id,
            owner=owner,
            name=name,
            labels=labels,
            chip_ids=chip_ids,
            since=_timestamp(since),
            failed=failed,
        )
        leases: list[lease_pb2.PastLease] = []
        while len(leases) < limit:
            request.page_size = min(limit - len(leases), _LARGEST_PAGE)
            page = self._connection.ask(self._connection.leases.ListHistory, request)
            leases += page.leases
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        return leases

    def usage(
        self,
        since: datetime.datetime | datetime.timedelta | None = None,
        until: datetime.datetime | datetime.timedelta | None = None,
    ) -> lease_pb2.GetUsageResponse:
        """Each owner's chip-time, by default over all of the history."""
        request = lease_pb2.GetUsageRequest(since=_timestamp(since), until=_timestamp(until))
        return self._connection.ask(self._connection.leases.GetUsage, request)

    def problems(self) -> inventory_pb2.ListProblemsResponse:
        """What the daemon needs an admin to put right."""
        return self._connection.ask(self._connection.inventory.ListProblems, inventory_pb2.ListProblemsRequest())


def _this_process() -> lease_pb2.Process | None:
    """By which the daemon knows a local job over TCP. `None` without `/proc`, where no daemon runs either."""
    try:
        stat = Path("/proc/self/stat").read_bytes()
    except OSError:
        return None
    # The second field is the program's name, in brackets, and may have anything in it.
    from_third_field = stat.rpartition(b")")[2].split()
    return lease_pb2.Process(pid=os.getpid(), start_ticks=int(from_third_field[_START_TIME_FIELD - 3]))


def _duration(name: str, seconds: float | None) -> Duration | None:
    if not seconds:
        return None
    if isinstance(seconds, bool | str) or not seconds > 0:
        raise InvalidRequest(f"{name} is {seconds!r}; give a number of seconds, or math.inf")
    fraction, whole = math.modf(min(seconds, _FOR_EVER_SECONDS))
    return Duration(seconds=int(whole), nanos=int(fraction * 1e9))


def _timestamp(moment: datetime.datetime | datetime.timedelta | None) -> Timestamp | None:
    if moment is None:
        return None
    if isinstance(moment, datetime.timedelta):
        moment = datetime.datetime.now(datetime.timezone.utc) - moment
    stamp = Timestamp()
    # Python takes a time without a zone for local, and protobuf for UTC.
    stamp.FromDatetime(moment.astimezone(datetime.timezone.utc))
    return stamp
