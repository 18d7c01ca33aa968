"""The stubs of one connection to a daemon."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tpud import _channel, _retry
from tpud._errors import DAEMON_SILENT, Error, Unavailable
from tpud.v1.context_pb2_grpc import ContextServiceStub
from tpud.v1.inventory_pb2_grpc import InventoryServiceStub
from tpud.v1.lease_pb2_grpc import LeaseServiceStub
from tpud.v1.topology_pb2 import ListPlatformsRequest
from tpud.v1.topology_pb2_grpc import TopologyServiceStub

T = TypeVar("T")


class Connection:
    def __init__(self, address: str, identity: _channel.Identity | None) -> None:
        self.address = address
        self.identity = identity
        self.channel = _channel.connect(address, identity)
        self.metadata = _channel.metadata(identity)
        self.topology = TopologyServiceStub(self.channel)
        self.leases = LeaseServiceStub(self.channel)
        self.inventory = InventoryServiceStub(self.channel)
        self.contexts = ContextServiceStub(self.channel)
        self.has_been_answered = False
        """Until then, an outage may be just a wrong address."""

    def ask(self, method: Callable[..., T], request: Any, patience: float = 0.0) -> T:
        """Makes a call that waits for nothing, and repeats it through an outage of up to `patience` seconds."""
        try:
            reply = _retry.call(lambda: method(request, _channel.ANSWER_SECONDS, self.metadata), patience)
        except Unavailable as error:
            if not error.reason:
                self.check_identity()
            raise
        self.has_been_answered = True
        return reply

    def check_identity(self) -> None:
        """Raises if what looks like an outage is a daemon that our identity is not for."""
        if self.identity is not None and not self.has_been_answered:
            _channel.check_tls(self.address, self.identity)

    def is_silent(self) -> bool:
        """Whether the daemon takes a question and leaves it unanswered."""
        try:
            self.ask(self.topology.ListPlatforms, ListPlatformsRequest())
        except Error as error:
            return error.reason == DAEMON_SILENT
        return False
