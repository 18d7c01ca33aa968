"""The variables with which this process opens exactly its lease's chips."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from tpud._errors import TooLate
from tpud.v1 import lease_pb2

# Any user can start a daemon, so we take from one only names that load no code and values that run none.
_SETTABLE = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD",
    "CLOUD_TPU_TASK_ID",
    "CUDA_VISIBLE_DEVICES",
    "ENABLE_ICI_RESILIENCY",
    "JAX_COORDINATOR_ADDRESS",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_PORT",
    "MEGASCALE_SLICE_ID",
    "RANK",
    "TPUD_RENDEZVOUS",
    "TPU_ACCELERATOR_TYPE",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_MULTIPROCESS_DP",
    "TPU_NAME",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_BOUNDS",
    "TPU_PROCESS_PORT",
    "TPU_RUNTIME_METRICS_PORTS",
    "TPU_SKIP_MDS_QUERY",
    "TPU_TOPOLOGY",
    "TPU_TOPOLOGY_ALT",
    "TPU_TOPOLOGY_WRAP",
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_WORKER_HOSTNAMES",
    "TPU_WORKER_ID",
    "WORLD_SIZE",
}
_ONLY_UNSET = {"JAX_COORDINATOR_PORT", "TPU_PROCESS_ADDRESSES_PATH", "TPU_VISIBLE_DEVICE_PATHS"}
_VALUE = re.compile(r"[A-Za-z0-9,.:_\[\]-]*")


# What `apply` has changed in this process, with the earlier values.
_replaced: dict[str, str | None] = {}


def _log_folder() -> str:
    """libtpu's usual one belongs to whoever ran first."""
    folder = Path(f"/tmp/tpu_logs_{os.geteuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
            return str(folder)
    return "disabled"


class Environment(dict[str, str]):
    """The variables that a lease sets. `apply` them to this process, or give a child `over(os.environ)`."""

    def __init__(self, lease: lease_pb2.Lease, rank: lease_pb2.Rank, check_usable_here: Callable[[], None]) -> None:
        variables = {**lease.env, **rank.env}
        super().__init__((k, v) for k, v in variables.items() if k in _SETTABLE and _VALUE.fullmatch(v))
        identity = {"TPUD_LEASE": lease.id, "TPUD_FENCE": str(lease.fence)}
        self._identity = {name: value for name, value in identity.items() if _VALUE.fullmatch(value)}
        self.unset = frozenset(name for name in lease.unset_env if name in _SETTABLE or name in _ONLY_UNSET)
        """Those that it takes away, since they describe the slice around it."""
        self._check_usable_here = check_usable_here

    def over(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """A whole environment: `inherited`, as this lease changes it."""
        changed = {name: value for name, value in inherited.items() if name not in self.unset}
        changed.update(self)
        changed.update(self._identity)
        # It would be another lease's.
        changed.pop("TPUD_SECRET", None)
        if "ALLOW_MULTIPLE_LIBTPU_LOAD" in self and "TPU_LOG_DIR" not in changed:
            changed["TPU_LOG_DIR"] = _log_folder()
        return changed

    def apply(self) -> None:
        """Sets them in this process. Importing JAX first is fine; using it is not."""
        self._check_usable_here()
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge is not None and bridge.backends_are_initialized():
            raise TooLate("JAX has already chosen its devices; apply the lease's env before the first JAX operation")
        if b"/libtpu.so" in Path("/proc/self/maps").read_bytes():
            raise TooLate("libtpu is already loaded; apply the lease's env before anything uses the TPU")
        # An earlier lease's variables must not pass for the host's own.
        original = {name: value for name, value in {**os.environ, **_replaced}.items() if value is not None}
        wanted = self.over(original)
        for name in {*os.environ, *wanted}:
            if os.environ.get(name) != wanted.get(name):
                _replaced.setdefault(name, os.environ.get(name))
                if name in wanted:
                    os.environ[name] = wanted[name]
                else:
                    del os.environ[name]
