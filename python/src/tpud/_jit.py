"""A JAX function that is lowered here and run on a hosted lease."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import mlir

from tpud._context import Context
from tpud._errors import InvalidRequest, Unsupported
from tpud.arrays import Abstract, Array, Executable

# Those that change what a function is traced to.
_settings = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)

_SHARDING = re.compile(r"\b(sharding_constraint|shard_map|reshard|xla_pmap)\[")
_ONE_DEVICE = (
    "`lease.jit` runs on one device, and so cannot shard; install tpud-jax and call `lease.use_in_jax()`, "
    "after which `jax.jit` spans all the lease's devices"
)


class _Compiled(NamedTuple):
    executable: Executable
    results: list[Abstract]
    structure: Any


def _abstract(aval: Any) -> Abstract:
    return Abstract(aval.shape, aval.dtype, aval.weak_type)


def _is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _stand_in(abstract: Abstract) -> Any:
    return jax.ShapeDtypeStruct(abstract.shape, abstract.dtype, weak_type=abstract.weak_type)


def _as_stored(abstract: Abstract) -> Any:
    return jax.eval_shape(jax.random.key_data, _stand_in(abstract)) if _is_key(abstract.dtype) else abstract


def _prepare(leaf: Any) -> tuple[Any, Abstract]:
    """What to send, and what JAX would take it for."""
    if isinstance(leaf, Array):
        return leaf, leaf.abstract
    if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
        raise Unsupported(_ONE_DEVICE)
    abstract = _abstract(jax.typeof(leaf))
    if not isinstance(abstract.dtype, np.dtype):
        return jax.random.key_data(leaf), abstract
    return np.asarray(leaf, abstract.dtype), abstract


def _check_numbers(results: Sequence[Array]) -> None:
    """As `jax.debug_nans` and `jax.debug_infs` have JAX do."""
    for setting, name, is_bad in (("jax_debug_nans", "nan", np.isnan), ("jax_debug_infs", "inf", np.isinf)):
        if not getattr(jax.config, setting):
            continue
        for result in results:
            if jax.dtypes.issubdtype(result.dtype, np.inexact) and is_bad(np.asarray(result)).any():
                raise FloatingPointError(f"invalid value ({name}) encountered in a result of lease.jit")


class Jitted:
    def __init__(
        self,
        context: Context,
        function: Callable[..., Any],
        has_other_chips: bool,
        ordinal: int,
        donate_argnums: int | Sequence[int],
        static_argnums: int | Sequence[int],
        static_argnames: str | Sequence[str],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._context = context
        self._has_other_chips = has_other_chips
        self._ordinal = ordinal
        numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
        names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
        # An argument is static whether it is passed by position or by name.
        declared = inspect.signature(function).parameters.values() if numbers or names else ()
        parameters = [it.name for it in declared if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        self._static_numbers = {*numbers, *(parameters.index(name) for name in names if name in parameters)}
        self._static_names = {*names, *(name for number, name in enumerate(parameters) if number in numbers)}
        self._jitted = jax.jit(
            function,
            keep_unused=True,
            donate_argnums=donate_argnums,
            static_argnums=tuple(self._static_numbers),
            static_argnames=tuple(self._static_names),
        )
        self._compiled: dict[Hashable, _Compiled] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        count = len(args)
        static_args = {number % count: args[number] for number in self._static_numbers if -count <= number < count}
        static_kwargs = {name: kwargs.pop(name) for name in self._static_names if name in kwargs}
        traced_args = [None if number in static_args else value for number, value in enumerate(args)]
        leaves, structure = jax.tree.flatten((traced_args, kwargs))
        prepared = [_prepare(leaf) for leaf in leaves]
        abstracts = tuple(abstract for _, abstract in prepared)

        # With their types, since 1, 1.0 and True are equal.
        statics = tuple((place, type(value), value) for place, value in (*static_args.items(), *static_kwargs.items()))
        key = structure, abstracts, statics, _settings(jax.config)
        compiled = self._compiled.get(key)
        if compiled is None:
            stand_ins, named = structure.unflatten(map(_stand_in, abstracts))
            positional = [static_args.get(number, stand_in) for number, stand_in in enumerate(stand_ins)]
            compiled = self._compile(self._jitted.trace(*positional, **named, **static_kwargs), abstracts)
            self._compiled[key] = compiled

        results = compiled.executable(*(value for value, _ in prepared), ordinal=self._ordinal)
        for result, abstract in zip(results, compiled.results, strict=True):
            result.abstract = abstract
        _check_numbers(results)
        return compiled.structure.unflatten(results)

    def _compile(self, traced: Any, given: Sequence[Abstract]) -> _Compiled:
        for aval, abstract in zip(traced.jaxpr.in_avals, given, strict=True):
            if aval.dtype != abstract.dtype:
                raise InvalidRequest(
                    f"an array on the device is {abstract.dtype}, which JAX takes as {aval.dtype}; "
                    "convert it before `put`, or enable jax_enable_x64"
                )
        # As text, which a plugin older than this JAX reads more often than it does bytecode.
        # And as for export, which keeps to the operations that older plugins know.
        portably = mlir.LoweringParameters(for_export=True)
        text = traced.lower(lowering_platforms=(self._context.platform,), _private_parameters=portably).as_text()
        is_partitioned = re.search(r"mhlo\.num_(partitions|replicas) = (?!1 )", text)
        if is_partitioned or (self._has_other_chips and _SHARDING.search(str(traced.jaxpr))):
            raise Unsupported(_ONE_DEVICE)
        executable = Executable(self._context, text, [_as_stored(abstract) for abstract in given], ())
        return _Compiled(
            executable, [_abstract(aval) for aval in traced.jaxpr.out_avals], jax.tree.structure(traced.out_info)
        )
