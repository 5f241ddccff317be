"""Loads and compiles programs, and turns their errors into exceptions."""

import atexit
import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from weft import Error, _native
from weft._torch.options import Options

# The C API's error codes.
_OUT_OF_MEMORY, _INDEX_OUT_OF_RANGE = 6, 8
# DLPack's codes.
_DEVICE_CODES = {"cpu": 1, "cuda": 2}
_INT, _UINT, _FLOAT = 0, 1, 2
_TYPE_CODES = {torch.bfloat16: 4, torch.bool: 6, torch.float8_e4m3fn: 10, torch.float8_e5m2: 12}

GUARDS: Any = torch._C._dynamo.guards  # has constructors of tensors that bypass the dispatcher
view = GUARDS._reinterpret_tensor  # takes a shape, strides and an offset from the tensor's first element

Layout = tuple[int, int, bool, Sequence[int], Sequence[int]]


def layout(dtype: torch.dtype, on_host: bool, shape: Sequence[int], strides: Sequence[int]) -> Layout:
    code = _TYPE_CODES.get(dtype, _FLOAT if dtype.is_floating_point else _INT if dtype.is_signed else _UINT)
    return code, 8 * dtype.itemsize, on_host, tuple(shape), tuple(strides)


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """The quickest form of `empty_strided`. PyTorch's own for CUDA uses the current device."""
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return getattr(GUARDS, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def conform(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Gives a tensor the strides it was traced with, which an op or a saved-tensor hook may have changed."""
    if tensor.numel() == 0 or all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[distinct] = tensor[distinct]
    return result


def retype(
    tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """Like `view`, for elements of another type. The offset counts those of the narrower type."""
    count = dtype.itemsize // tensor.itemsize
    if count > 1:
        return view(view(tensor, (count,), (1,), offset).view(dtype), shape, strides, 0)  # type: ignore[no-any-return]
    return view(view(tensor, (1,), (1,), 0).view(dtype), shape, strides, offset)  # type: ignore[no-any-return]


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    strides = (*(2 * stride for stride in tensor.stride()), 1)
    return retype(tensor, tensor.dtype.to_real(), (*tensor.shape, 2), strides, 0)


def _fail(source: str | None, code: int, line: int, message: str) -> NoReturn:
    if code == _INDEX_OUT_OF_RANGE:
        raise IndexError(message)
    if code == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(message)
    if source is None:
        raise Error(message)
    with tempfile.NamedTemporaryFile("w", prefix="weft-", suffix=".weft", delete=False) as file:
        file.write(source)
    place = f"{file.name}:{line}" if line else file.name
    raise Error(f"{place}: {message}\nThat file holds the program, for weft-opt and weft-run.")


@functools.cache
def _context() -> _native.Context:
    return _native.Context(functools.partial(_fail, None))


def raise_bad_index(device: torch.device) -> None:
    """Raises the `IndexError` of an earlier call, if there is one that no call has reported. It does not wait."""
    _context().poll((_DEVICE_CODES[device.type], device.index or 0))


@functools.cache
def _report_at_exit(device: torch.device) -> None:
    """Names the function whose bad index no later call has reported. After a trap, PyTorch's error does not."""

    @atexit.register
    def report() -> None:
        try:
            raise_bad_index(device)
        except IndexError as error:
            print(f"weft: {error}", file=sys.stderr)
        except Error:
            pass  # the device has failed for another reason, which PyTorch reports


@functools.lru_cache(maxsize=1024)
def _load(
    source: str, symbols: int, device: torch.device, options: Options, library: bool, label: str, traps: bool
) -> _native.Function:
    if device.type == "cuda" and torch.cuda.is_initialized():
        _report_at_exit(device)
    empty = allocator(device)
    return _native.Function(
        _context(),
        source,
        {
            "strict": str(int(options.strict)),
            "batch_invariant": str(int(options.batch_invariant)),
            "label": label,
            "bad_index": "trap" if traps else "nan_or_trap",  # PyTorch reads results without asking Weft for errors.
            "library_matmul": str(int(library)),
        },
        [f"n{i}" for i in range(symbols)],
        (_DEVICE_CODES[device.type], device.index or 0),
        torch.Tensor.__dlpack_c_exchange_api__,
        lambda size: empty((size,), (1,), torch.uint8),
        functools.partial(_fail, source),
    )


@dataclass(frozen=True)
class Specialization:
    """A program, and the arguments with which it was traced."""

    source: str
    device: torch.device
    options: Options
    layouts: tuple[Layout, ...]
    sizes: tuple[int, ...]
    representative: bool  # no size is a guess
    library: bool = False  # the compiler may call cuBLASLt
    # These say what happens on an index out of range, and change no kernel.
    label: str = field(default="", compare=False)
    traps: bool = field(default=False, compare=False)  # even if the program's own outputs would be NaN

    @property
    def function(self) -> _native.Function:
        return _load(self.source, len(self.sizes), self.device, self.options, self.library, self.label, self.traps)

    def report(self) -> Any:
        return json.loads(self.function.emit("report", self.layouts, self.sizes))


@contextlib.contextmanager
def compiling() -> Iterator[Callable[[Specialization], None]]:
    """Gives a function that starts to compile a program on another thread. The end of the block waits for all."""
    started: dict[Specialization, Future[None]] = {}

    def start(program: Specialization) -> None:
        if program.representative and program not in started:
            started[program] = pool.submit(program.function.prepare, program.layouts, program.sizes)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield start
    for compiled in started.values():
        compiled.result()
