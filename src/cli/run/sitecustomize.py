"""Python runs this as it starts in a job that has part of a host, or that `tpud run --per-chip` has started.

torch_xla's launchers count a host's chips from 0, and always start processes of their own. Nothing else is changed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_PROCESSES = os.path.join(os.path.dirname(__file__), "processes.json")


def _adapt(torch_xla: Any) -> None:
    pjrt = importlib.import_module("torch_xla._internal.pjrt")
    if os.path.exists(_PROCESSES):
        _divide_the_lease(pjrt)
    else:
        _start_no_processes(torch_xla, pjrt)


def _divide_the_lease(pjrt: Any) -> None:
    with open(_PROCESSES) as file:
        processes = importlib.import_module("json").load(file)

    def configure_topology(local_rank: int, *_: Any, **__: Any) -> None:
        for name in processes["unset"]:
            os.environ.pop(name, None)
        os.environ.update({**processes["shared"], **processes["ranks"][local_rank]})

    pjrt.tpu.num_local_processes = lambda: len(processes["ranks"])
    pjrt.tpu.configure_topology = configure_topology


def _start_no_processes(torch_xla: Any, pjrt: Any) -> None:
    def run_here(function: Callable[..., Any], *args: Any, start_method: str = "spawn", **kwargs: Any) -> Any:
        rank, count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        work = functools.partial(function, *args, **kwargs)
        return pjrt._run_thread_per_device(rank, count, work, pjrt.initialize_multiprocess)

    def refuse_one_process(*_: Any) -> None:
        raise RuntimeError("this script asks for one process, and `tpud run --per-chip` starts one for each chip")

    def launch(
        fn: Callable[..., Any], args: tuple[Any, ...] = (), start_method: str = "", debug_single_process: bool = False
    ) -> None:
        pjrt.spawn(fn, 1 if debug_single_process else None, args=args)

    vars(pjrt).update(run_multiprocess=run_here)
    if os.environ["WORLD_SIZE"] != "1":
        vars(pjrt).update(_run_singleprocess=refuse_one_process)
    # This process has all its variables.
    pjrt.tpu.configure_topology = lambda *_, **__: None
    torch_xla.launch = launch


class _AfterTorchXla:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch_xla" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        # Whoever asks may only want to know that it is installed.
        sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_adapt(module: Any) -> None:
                load(module)
                _adapt(module)

            vars(spec.loader).update(exec_module=load_and_adapt)
        return spec


sys.meta_path.insert(0, _AfterTorchXla())

# The installation may have one of its own.
sys.path.remove(os.path.dirname(__file__))
_this = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
