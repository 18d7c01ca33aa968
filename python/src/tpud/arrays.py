"""Arrays and programs on a hosted lease's devices. Needs `tpud[numpy]`."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tpud._context import Context
from tpud._errors import InvalidRequest, NotFound
from tpud.v1 import context_pb2 as pb

__all__ = ["Array", "Executable", "Typed"]

_PIECE_BYTES = 1 << 20
# Arguments go within the call up to this much in all, and beyond it ahead of the call.
_MOST_INLINE_BYTES = 4 << 20

_NUMPY_NAMES = {
    "PRED": "?",
    **{f"S{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"f{size}" for size in (2, 4, 8)},
    **{f"C{8 * size}": f"c{size}" for size in (8, 16)},
}
# An older ml_dtypes lacks some.
_ML_DTYPES_NAMES = {
    "BF16": "bfloat16",
    **{f"S{bits}": f"int{bits}" for bits in (2, 4)},
    **{f"U{bits}": f"uint{bits}" for bits in (2, 4)},
    **{f"F8{form.upper()}": f"float8_{form}" for form in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz")},
    **{f"F8{form.upper()}": f"float8_{form}" for form in ("e5m2", "e5m2fnuz", "e8m0fnu")},
    "F4E2M1FN": "float4_e2m1fn",
}
_DTYPES: dict[int, np.dtype[Any]] = {
    pb.ElementType.Value(f"ELEMENT_TYPE_{name}"): np.dtype(dtype)
    for name, dtype in {
        **_NUMPY_NAMES,
        **{name: getattr(ml_dtypes, ours) for name, ours in _ML_DTYPES_NAMES.items() if hasattr(ml_dtypes, ours)},
    }.items()
}
_ELEMENT_TYPES = {dtype: pb.ElementType.ValueType(number) for number, dtype in _DTYPES.items()}


class Typed(Protocol):
    """An array, or anything else with its shape and dtype."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


class Abstract(NamedTuple):
    """An array as JAX sees it. For random keys that differs from how it is stored."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False


def _array_type(like: Typed) -> pb.ArrayType:
    element_type = _ELEMENT_TYPES.get(np.dtype(like.dtype))
    if element_type is None:
        raise InvalidRequest(f"a device cannot hold the dtype {like.dtype}")
    return pb.ArrayType(element_type=element_type, dims=like.shape)


def _on_host(value: npt.ArrayLike) -> npt.NDArray[Any]:
    array = np.asarray(value)
    return np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _as_bytes(array: npt.NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Array:
    """An array on a device. `numpy.asarray` fetches it, and dropping it frees it."""

    __slots__ = ("_context", "_data", "_handle", "abstract", "dtype", "ordinal", "shape")

    def __init__(self, context: Context, buffer: pb.Buffer, stored: Abstract) -> None:
        self._context = context
        self._handle = buffer.handle
        self._data = buffer.data if buffer.HasField("data") else None
        self.shape: tuple[int, ...] = stored.shape
        self.dtype: np.dtype[Any] = stored.dtype
        self.ordinal: int = buffer.ordinal
        self.abstract = stored

    @property
    def is_deleted(self) -> bool:
        return not self._handle

    def delete(self) -> None:
        handle, self._handle = self._handle, ""
        if handle:
            self._context.drop(handle)

    __del__ = delete

    def _live_handle(self, context: Context) -> str:
        if self.is_deleted:
            raise NotFound("this array has been donated or deleted")
        if context is not self._context:
            raise InvalidRequest("this array belongs to another lease; fetch it with numpy.asarray first")
        return self._handle

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError("an array on a device cannot be read without a copy")
        if not isinstance(self.abstract.dtype, np.dtype):
            raise TypeError("a random key is no NumPy array; `lease.jit(jax.random.key_data)` gives its data")
        context = self._context
        request = context.signed(pb.GetBufferRequest(handle=self._live_handle(context)))
        array = np.empty(self.shape, self.dtype)

        def fetch() -> None:
            unfilled = _as_bytes(array)
            for reply in context.stub.GetBuffer(request, metadata=context.metadata):
                piece = reply.data
                unfilled[: len(piece)] = piece
                unfilled = unfilled[len(piece) :]

        if self._data is None:
            context.retried(fetch)
        else:
            _as_bytes(array)[:] = self._data
        return np.asarray(array, dtype)

    def item(self) -> Any:
        return np.asarray(self).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __eq__(self, other: Any) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: Any) -> Any:
        return np.asarray(self) != other

    __hash__ = object.__hash__

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle or a copy is a NumPy array, since a second owner of the handle would free it twice."""
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"tpud.Array({self.dtype}{list(self.shape)} on ordinal {self.ordinal})"


def put(context: Context, value: npt.ArrayLike, ordinal: int) -> Array:
    array = _on_host(value)
    first = context.signed(pb.PutBufferRequest(type=_array_type(array), ordinal=ordinal))
    data = _as_bytes(array)

    def pieces() -> Iterator[pb.PutBufferRequest]:
        yield first
        for start in range(0, len(data), _PIECE_BYTES):
            yield pb.PutBufferRequest(data=bytes(data[start : start + _PIECE_BYTES]))

    # Memory that has been dropped may be what makes room.
    context.flush()
    reply = context.retried(lambda: context.stub.PutBuffer(pieces(), metadata=context.metadata))
    return Array(context, reply.buffer, Abstract(array.shape, array.dtype, getattr(value, "weak_type", False)))


class Executable:
    """A compiled program. It lasts as long as its lease."""

    def __init__(
        self, context: Context, program: str | bytes, parameters: Sequence[Typed], replicas: Sequence[int]
    ) -> None:
        request = pb.CompileRequest(
            program=program.encode() if isinstance(program, str) else program,
            parameters=map(_array_type, parameters),
            replica_ordinals=replicas,
        )
        reply = context.call(context.stub.Compile, request)
        self._context = context
        self._handle = reply.executable
        self._replicas = replicas
        self._arity = len(parameters)
        self.results = [Abstract(tuple(result.dims), _DTYPES[result.element_type]) for result in reply.results]

    def __call__(self, *arguments: npt.ArrayLike, ordinal: int = 0) -> list[Array]:
        """Runs it. A replicated program takes and returns the arrays of each replica in turn."""
        context = self._context
        request = pb.ExecuteRequest(executable=self._handle, ordinal=ordinal, request_id=secrets.token_hex(8))
        ordinals = [replica for replica in self._replicas for _ in range(self._arity)]
        on_device = {}
        room = _MOST_INLINE_BYTES
        for value, where in zip(arguments, itertools.chain(ordinals, itertools.repeat(ordinal)), strict=False):
            if not isinstance(value, Array):
                array = _on_host(value)
                if array.nbytes <= room:
                    room -= array.nbytes
                    request.arguments.add(data=array.tobytes(), type=_array_type(array))
                    continue
                value = put(context, array, where)
            handle = value._live_handle(context)
            on_device[handle] = value
            request.arguments.add(handle=handle)

        request.delete.extend(context.take_dropped())
        try:
            reply = context.call(context.stub.Execute, request)
        except BaseException:
            # After Ctrl-C or an outage the call may have run, or may not have arrived.
            for handle in (request.request_id, *request.delete):
                context.drop(handle)
            raise
        for handle in reply.donated:
            on_device[handle]._handle = ""
        return [Array(context, buffer, stored) for buffer, stored in zip(reply.results, itertools.cycle(self.results))]
