from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeAlias

_Layout: TypeAlias = tuple[int, int, bool, Sequence[int], Sequence[int]]
_Fail: TypeAlias = Callable[[int, int, str], NoReturn]

version: str

class Context:
    def __init__(self, fail: _Fail, /) -> None: ...
    def poll(self, device: tuple[int, int], /) -> None: ...

class Function:
    def __init__(
        self,
        context: Context,
        source: str,
        options: Mapping[str, str],
        symbols: Sequence[str],
        device: tuple[int, int],
        exchange: object,
        allocate: Callable[[int], object],
        fail: _Fail,
        /,
    ) -> None: ...
    def call(self, *arguments: object) -> None: ...
    def prepare(self, tensors: Sequence[_Layout], sizes: Sequence[int], /) -> None: ...
    def emit(self, stage: str, tensors: Sequence[_Layout], sizes: Sequence[int], /) -> str: ...
