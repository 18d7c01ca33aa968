"""The stubs of one connection to a daemon."""

from __future__ import annotations

from tpud import _channel
from tpud.v1.context_pb2_grpc import ContextServiceStub
from tpud.v1.inventory_pb2_grpc import InventoryServiceStub
from tpud.v1.lease_pb2_grpc import LeaseServiceStub
from tpud.v1.topology_pb2_grpc import TopologyServiceStub


class Connection:
    def __init__(self, address: str, identity: _channel.Identity | None) -> None:
        self.address = address
        self.channel = _channel.connect(address, identity)
        self.metadata = _channel.metadata(address, identity)
        self.topology = TopologyServiceStub(self.channel)
        self.leases = LeaseServiceStub(self.channel)
        self.inventory = InventoryServiceStub(self.channel)
        self.contexts = ContextServiceStub(self.channel)
