"""Compiled graphs serve later processes."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import weft
from harness import Context, same
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from weft._torch import executable, passes


class Moved:
    def __reduce__(self):
        return torch.tensor, (torch.arange(3).tolist(),)


def hits_cache(call):
    """Makes the call as a new process would, and says whether it found its graph on disk."""
    torch.compiler.reset()
    counters.clear()
    return call(), counters["aot_autograd"]["autograd_cache_hit"] > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_step_is_not_traced_again(ctx: Context, dynamic, monkeypatch):
    block = torch.compiler.nested_compile_region(lambda x: F.log_softmax(x.sin(), -1))

    def function(x, w, steps):
        steps.add_(1)
        return block(x @ w).median(-1).values * torch.tensor([2.0], device=x.device)

    def step(fn):
        y = fn(x, w, steps := ctx.tensor([1]))
        return y, torch.autograd.grad(y.sum(), w), steps

    x, w = ctx.randn(5, 7), ctx.randn(7, 9).requires_grad_()
    assert not hits_cache(lambda: step(ctx.compile(function, dynamic)))[1]
    monkeypatch.delattr(passes.PassCompiler, "_lower")
    got, is_hit = hits_cache(lambda: step(ctx.compile(function, dynamic)))
    assert is_hit
    same(got, step(function))


def test_backward_graph_holds_no_constant(ctx: Context, monkeypatch):
    """PyTorch could not pickle one that is on a GPU."""
    constants, compile = {}, passes.PassCompiler.compile

    def watch(self, kind, module, inputs):
        constants[kind] = len(module.graph.find_nodes(op="get_attr"))
        return compile(self, kind, module, inputs)

    monkeypatch.setattr(passes.PassCompiler, "compile", watch)
    x = ctx.randn(2).requires_grad_()
    ctx.compile(lambda x: x * torch.tensor([2.0, 3.0], device=x.device))(x).sum().backward()
    assert x.grad.tolist() == [2, 3]
    assert constants == {"forward": 1, "backward": 0}


def test_constant_is_stored_and_loaded_for_real():
    """A GPU's tensor is pickled by ops, which tracing would make fake."""
    with FakeTensorMode():
        loaded = executable.deserialize(executable.serialize(executable.Executable("", {"c": Moved()}, None)))
    assert loaded.constants["c"].tolist() == [0, 1, 2]


def test_entry_serves_only_its_own_settings(ctx: Context):
    def function(x):
        return x @ x + torch.ones((), device=x.device)

    def is_hit(backend="weft", **options):
        got, found = hits_cache(lambda: torch.compile(function, backend=backend, options=options)(x))
        same(got, function(x), tolerance=2e-2)
        return found

    x = ctx.randn(4, 4)
    assert [is_hit(), is_hit(), is_hit(strict=True), is_hit(strict=True)] == [False, True, False, True]
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(ctx.device, dtype):
            assert not is_hit()


def test_float_that_tracing_fixes_is_never_stale(ctx: Context):
    def function(x, s):
        return F.rms_norm((x * s).clamp(-s, s), (13,), eps=s / 8)

    fn, x = ctx.compile(function, None), ctx.randn(4, 13)
    for s in 0.5, 1.5, 2.25, 0.75:
        same(fn(x, s), function(x, s))


def test_entry_keeps_its_guards(ctx: Context):
    def function(a, b):
        a.mul_(2)
        return a + b

    fn = ctx.compile(function)
    for expected in False, True:
        assert hits_cache(lambda: fn(ctx.randn(6), ctx.randn(6)))[1] == expected
    ours = ctx.randn(9)
    theirs = ours.clone()
    same((fn(ours[:6], ours[2:8]), ours), (function(theirs[:6], theirs[2:8]), theirs))


def test_entry_serves_only_inputs_that_overlap_as_its_own(ctx: Context):
    def function(a, b):
        return a.mul_(2) + b

    def call(fn, start):
        both = torch.arange(12.0, device=ctx.device)
        return fn(both[:6], both[start : start + 6]), both

    for start, expected in (2, False), (3, False), (6, False), (2, True):
        got, is_hit = hits_cache(functools.partial(call, ctx.compile(function), start))
        same(got, call(function, start))
        assert is_hit == expected


@pytest.mark.parametrize("ctx", ["cpu"], indirect=True)
def test_bad_index_names_the_function_that_found_the_entry(ctx: Context):
    def first(x, i):
        return x[i]

    def second(x, i):
        return x[i]

    x = ctx.randn(4)
    ctx.compile(first)(x, ctx.tensor([1]))
    assert hits_cache(lambda: ctx.compile(second)(x, ctx.tensor([1])))[1]
    with pytest.raises(IndexError, match="second"):
        ctx.compile(second)(x, ctx.tensor([9]))


def test_empty_cache_directory_turns_it_off(ctx: Context, monkeypatch):
    monkeypatch.setenv("WEFT_CACHE_DIR", "")
    fn, x = ctx.compile(lambda x: x + 1), ctx.randn(3)
    assert [hits_cache(lambda: fn(x))[1] for _ in range(2)] == [False, False]


SCRIPT = """
import sys, torch, weft.torch
from pathlib import Path
from torch._dynamo.utils import counters

def function(x, w):
    return (x @ w).softmax(-1)

role, device, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
x, w = torch.randn(3, 5, device=device), torch.randn(5, 4, device=device, requires_grad=True)
if role == "load":
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
results = [torch.compile(function, backend="weft")(x, w)]
assert counters["aot_autograd"]["autograd_cache_hit"] == (role == "load")
torch._dynamo.config.enable_aot_compile = True
if role == "save":
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    saved = torch.compile(function, backend="weft", fullgraph=True).aot_compile(((x, w), {}))
    saved.save_compiled_function(str(folder / "function"))
else:
    with open(folder / "function", "rb") as file:
        results.append(torch.compiler.load_compiled_function(file)(x, w))
for y in results:
    torch.testing.assert_close(*((z, torch.autograd.grad(z[0, 0], w)) for z in (y, function(x, w))))
"""


def test_artifacts_and_saved_function_in_another_process(ctx: Context, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    for role in "save", "load":
        caches = {name: str(tmp_path / role / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "WEFT_CACHE_DIR")}
        subprocess.run([sys.executable, script, role, ctx.device, tmp_path], env=os.environ | caches, check=True)


def add_to(a, b):
    return checkpoint(torch.sin, a.add_(b), use_reentrant=False)


def test_saved_function_that_the_cache_would_skip_refuses_new_overlap(ctx: Context, tmp_path, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "enable_aot_compile", True)
    a, b = ctx.randn(4), ctx.randn(4)
    ctx.compile(add_to).compiled.aot_compile(((a.clone(), b), {})).save_compiled_function(str(tmp_path / "f"))
    with open(tmp_path / "f", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    same(loaded(a.clone(), b), add_to(a.clone(), b))
    both = ctx.randn(6)
    with pytest.raises(weft.Error, match="overlap"):
        loaded(both[:4], both[2:])
