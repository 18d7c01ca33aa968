"""The variables with which this process opens exactly its lease's chips."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from tpud._errors import TooLate

# Any user can start a daemon, so we take from one only names that load no code and values that run none.
_NAME = re.compile(
    r"ALLOW_MULTIPLE_LIBTPU_LOAD|CLOUD_TPU_TASK_ID|CUDA_VISIBLE_DEVICES|JAX_COORDINATOR_ADDRESS"
    r"|TPU_(ACCELERATOR_TYPE|(CHIPS_PER_)?(HOST|PROCESS)_BOUNDS|PROCESS_(ADDRESSES|PORT)|RUNTIME_METRICS_PORTS"
    r"|SKIP_MDS_QUERY|TOPOLOGY(_WRAP)?|VISIBLE_(CHIPS|DEVICES)|WORKER_(HOSTNAMES|ID))"
)
_VALUE = re.compile(r"[A-Za-z0-9,.:_\[\]-]*")


class Environment(dict[str, str]):
    """Pass it to a child process, or `apply` it to this one."""

    def __init__(self, variables: Mapping[str, str], check_usable_here: Callable[[], None]) -> None:
        super().__init__((k, v) for k, v in variables.items() if _NAME.fullmatch(k) and _VALUE.fullmatch(v))
        self._check_usable_here = check_usable_here

    def apply(self) -> None:
        """Sets them in this process. Importing JAX first is fine; using it is not."""
        self._check_usable_here()
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge is not None and bridge.backends_are_initialized():
            raise TooLate("JAX has already chosen its devices; apply the lease's env before the first JAX operation")
        if b"/libtpu.so" in Path("/proc/self/maps").read_bytes():
            raise TooLate("libtpu is already loaded; apply the lease's env before anything uses the TPU")
        os.environ.update(self)
