"""What JAX runs as it starts: the lease that the environment asks for."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpud_jax import _notices

if TYPE_CHECKING:
    from tpud_jax import _native

# Set by the process that holds a lease, for its children to see.
_HOLDER = "TPUD_HELD_BY"


def initialize() -> None:
    """JAX only logs what this raises, so all that can fail is left to the factory, whose errors it raises."""
    if _setting("TPUD_CHIPS") is None:
        if "TPUD_CHIPS" in os.environ:
            print("tpud: TPUD_CHIPS is empty, so JAX uses this machine's own devices", file=sys.stderr)
        return
    import jax

    if _is_helper():
        way_out = f"for a lease of its own, set {_HOLDER} to its own process id"
        print(f"tpud: process {os.getpid()} works for another, so it uses the local CPU; {way_out}", file=sys.stderr)
        jax.config.update("jax_platforms", "cpu")
        return
    # First, so that JAX cannot settle for the CPU whatever fails next.
    jax.config.update("jax_platforms", "tpud,cpu")
    from jax._src import xla_bridge

    xla_bridge.register_backend_factory("tpud", _make_client, priority=1000, fail_quietly=False)


def _setting(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _is_helper() -> bool:
    holder = _setting(_HOLDER)
    if holder == str(os.getpid()):
        return False
    # A data loader's workers may start before their parent takes its lease.
    process = multiprocessing.current_process()
    is_in_executor = getattr(vars(process).get("_target"), "__module__", None) == "concurrent.futures.process"
    return process.daemon or is_in_executor or (holder is not None and _is_alive(holder))


def _is_alive(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _make_client() -> Any:
    from tpud_jax import _backend

    try:
        if (_setting("JAX_DEFAULT_DEVICE") or "").lower() == "cpu":
            raise RuntimeError("JAX_DEFAULT_DEVICE is 'cpu', so JAX would not use the leased chips; leave it unset")
        return _backend.make_client(_lease())
    except RuntimeError as error:
        # JAX goes on to advise JAX_PLATFORMS.
        raise RuntimeError(f"{error}. Only with TPUD_CHIPS unset will JAX compute locally") from None


@functools.cache
def _lease() -> _native.Backend:
    from tpud_jax import _native

    identity, preemptible = _setting("TPUD_IDENTITY"), (_setting("TPUD_PREEMPTIBLE") or "no").lower()
    if preemptible not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"TPUD_PREEMPTIBLE is {preemptible!r}; give 1 or 0")
    script = os.fsencode(Path(sys.argv[0] if sys.argv else "").name).decode(errors="replace")
    lease = _native.acquire(
        os.environ["TPUD_CHIPS"],
        _setting("TPUD_ADDRESS"),
        Path(identity).expanduser() if identity else None,
        _setting("TPUD_WAIT"),
        preemptible in ("1", "true", "yes", "on"),
        "python" if script in ("", "-", "-c") else script,
    )
    os.environ[_HOLDER] = str(os.getpid())
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _native.exit_now, exitpriority=-100)
    _release_before_exec(_native.exit_now)
    _notices.follow(lease)
    return lease


def _release_before_exec(release: Callable[[], None]) -> None:
    """An exec runs no exit handler, so over TCP the lease would linger, and hold up the program that takes over."""

    def releasing(execute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(execute)
        def execute_after_release(path: Any, *args: Any, **kwargs: Any) -> Any:
            # One that fails leaves this program running.
            if isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK)):
                release()
            return execute(path, *args, **kwargs)

        return execute_after_release

    # The other forms of exec call these two.
    vars(os).update(execv=releasing(os.execv), execve=releasing(os.execve))
