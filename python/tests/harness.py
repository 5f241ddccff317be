"""The context through which a test compares compiled code with eager PyTorch."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}  # else exact

# ATen ops that only allocate, make a view or read one scalar. When `reshape`, `to` or `contiguous`
# has to move data, the profiler also records the `copy_` inside it, and that is not on this list.
PASSIVE_OPS = frozenset({
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_", "set_",
    "record_stream", "alias", "detach", "detach_", "lift_fresh", "as_strided", "as_strided_", "view", "view_as",
    "_unsafe_view", "_reshape_alias", "reshape", "flatten", "unflatten", "expand", "expand_as", "permute",
    "transpose", "t", "select", "slice", "narrow", "squeeze", "unsqueeze", "diagonal", "unfold", "split",
    "split_with_sizes", "chunk", "unbind", "to", "contiguous", "resolve_conj", "resolve_neg", "item",
    "_local_scalar_dense",
})  # fmt: skip
# PyTorch itself copies an incoming gradient into the layout that the backward graph was traced with.
GRADIENT_LAYOUT_OPS = frozenset({"clone", "copy_"})


on_gpu = pytest.mark.parametrize("ctx", ["cuda"], indirect=True)


@dataclass(frozen=True)
class Compiled:
    eager: Callable
    compiled: Callable

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled(*inputs)


def same(got: Any, want: Any, *, exact: bool = False, strides: bool = False, tolerance: float | None = None) -> None:
    """Asserts equal shapes, dtypes and values (NaN equals NaN) for a tensor or a nest of tensors."""
    for index, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"#{index} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        if strides:
            matching = all(n <= 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride()))
            assert matching, f"#{index} has strides {a.stride()}, not {b.stride()}"
        if not torch.equal(a, b):
            real = b.dtype.to_real()
            slack = 0.0 if exact or not real.is_floating_point else tolerance or TOLERANCE.get(real, 0.0)
            torch.testing.assert_close(a, b, rtol=slack, atol=slack, equal_nan=True, msg=f"#{index}: {{}}".format)


def storages(inputs: tuple) -> list[torch.Tensor]:
    """The whole buffer behind each tensor, so that a write outside a view shows too."""
    return [x.detach().new_empty(0).set_(x.untyped_storage()) for x in inputs if isinstance(x, torch.Tensor)]


@dataclass(frozen=True)
class Context:
    device: str

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape).to(self.device, dtype)

    def ints(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(low, high, shape).to(self.device, dtype)

    def tensor(self, data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(data, dtype=dtype, device=self.device)

    def compile(self, fn: Callable, dynamic: bool | None = False) -> Compiled:
        return Compiled(fn, torch.compile(fn, backend="weft", dynamic=dynamic, fullgraph=True))

    def fused(self, call: Callable, *inputs: Any, allow: frozenset[str] = frozenset()) -> Any:
        """Makes a call that is already compiled. Fails if PyTorch did any of the computing."""
        with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
            result = call(*inputs)
        computing, pending = set(), [event for event in trace.events() if event.cpu_parent is None]
        while pending:
            event = pending.pop()
            space, _, name = event.name.partition("::")
            if space != "aten" or name in PASSIVE_OPS:
                pending += event.cpu_children
            elif name not in allow:
                computing.add(name)
        assert not computing, f"fell back to PyTorch for {', '.join(sorted(computing))}"
        return result

    def agrees(
        self,
        fn: Callable,
        *inputs: Any,
        want: Any = None,
        grad: torch.Tensor | None = None,
        exact: bool = False,
        strides: bool = False,
        tolerance: float | None = None,
        allow: Iterable[str] = (),
    ) -> Any:
        """Calls `fn` compiled, twice, and compares its results and its effect on the inputs with eager.

        `fn` is a plain function, or comes from `compile` to reuse one cache over several inputs. Each
        call gets its own copy of the inputs, with their strides, offsets and sharing. `want` replaces
        eager's results as the right answer. With `grad`, the input gradients for that output gradient
        are compared too. `allow` names the ops that PyTorch may run. Returns the compiled results.
        """
        compiled = fn if isinstance(fn, Compiled) else self.compile(fn)

        def run(function: Callable, arguments: tuple) -> Any:
            result = function(*arguments)
            if grad is None:
                return result
            return result, torch.autograd.grad(result, [x for x in arguments if x.requires_grad], grad)

        after = copy.deepcopy(inputs)
        eager = run(compiled.eager, after)
        allowed = frozenset(allow) | (frozenset() if grad is None else GRADIENT_LAYOUT_OPS)
        for watched in (False, True):
            arguments = copy.deepcopy(inputs)
            got = self.fused(run, compiled, arguments, allow=allowed) if watched else run(compiled, arguments)
            same(got, eager if want is None else want, exact=exact, strides=strides, tolerance=tolerance)
            same(storages(arguments), storages(after), exact=exact, tolerance=tolerance)
        return got

    def rejects(self, compiled: Compiled, *inputs: Any) -> None:
        """Asserts that the call raises or, on a GPU, that the next one does once the device is synchronised."""
        try:
            compiled(*inputs)
            if self.device == "cuda":
                torch.cuda.synchronize()
                compiled(*inputs)
        except (IndexError, RuntimeError):
            return
        raise AssertionError("invalid input was accepted")
