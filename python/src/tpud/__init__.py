"""Lease TPU chips from a tpud daemon, and compute on them over the network.

with tpud.Client().acquire(chips=2, wait=60) as lease:
    lease.env.apply()
    import jax
"""

from tpud._channel import Identity
from tpud._client import Client, Device
from tpud._environment import Environment
from tpud._errors import (
    Error,
    Exhausted,
    InvalidRequest,
    LeaseLost,
    NoRoom,
    NotFound,
    PermissionDenied,
    TooLate,
    Unauthenticated,
    Unavailable,
    Unsupported,
    WaitTimedOut,
)
from tpud._lease import Lease

__all__ = [
    "Client",
    "Device",
    "Environment",
    "Error",
    "Exhausted",
    "Identity",
    "InvalidRequest",
    "Lease",
    "LeaseLost",
    "NoRoom",
    "NotFound",
    "PermissionDenied",
    "TooLate",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "WaitTimedOut",
]
