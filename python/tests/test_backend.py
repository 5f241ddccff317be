"""What the backend does around the kernels: regions, writes to inputs, symbols, fallbacks and errors."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import weft
from harness import Context, same
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from weft._torch import runtime
from weft._torch.options import Options
from weft._torch.regions import Plan
from weft._torch.translate import Region, translate
from weft.torch import explain

aten = torch.ops.aten


def test_explain_lists_kernels_and_fallbacks(ctx: Context, tmp_path: Path) -> None:
    report = explain(lambda x, w: (x.sin() @ w).softmax(-1).median(-1).values)(ctx.randn(65, 16), ctx.randn(16, 72))
    assert [program.ops for program in report.programs] == [["aten.sin.default"], ["aten._softmax.default"]]
    assert len(report.kernels) == 2
    assert [(f.op, f.reason) for f in report.fallbacks] == [
        ("aten.mm.default", "a library call"),
        ("aten.median.dim", "Weft has no such op"),
    ]
    assert "PyTorch: aten.mm.default: a library call" in str(report)
    assert [path.read_text() for path in report.save(tmp_path)] == [program.source for program in report.programs]


def test_group_norm_is_one_kernel(ctx: Context) -> None:
    def fn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, 4, weight, bias))

    inputs = ctx.randn(2, 16, 6, 6), ctx.randn(16), ctx.randn(16)
    report = explain(fn)(*inputs)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    same(ctx.compile(fn)(*inputs), fn(*inputs), strides=True)


def test_equal_layers_are_one_program(ctx: Context) -> None:
    def layers(x: Tensor, weights: list[Tensor]) -> Tensor:
        for w in weights:
            x = F.silu(x @ w)
        return x

    report = explain(layers)(ctx.randn(65, 72), [ctx.randn(72, 72) for _ in range(3)])
    assert [program.calls for program in report.programs] == [3]


def test_views_cost_no_kernel_and_share_memory(ctx: Context) -> None:
    def fn(x: Tensor) -> Any:
        y = x.t()[1:] @ x
        return y, y[::2].t(), x.view(-1)

    x = ctx.randn(6, 66)
    assert not explain(fn)(x).kernels
    y, part, flat = ctx.compile(fn)(x)
    same((y, part, flat), fn(x), strides=True)
    assert (part.data_ptr(), flat.data_ptr()) == (y.data_ptr(), x.data_ptr())


@pytest.mark.half_matmul
def test_casts_are_redone_rather_than_stored(ctx: Context) -> None:
    def fn(x: Tensor, w: Tensor) -> Tensor:
        wide = x.float()
        return wide + wide.sin().bfloat16() @ w

    first, second = explain(fn)(
        ctx.randn(65, 72, dtype=torch.bfloat16), ctx.randn(72, 72, dtype=torch.bfloat16)
    ).programs
    assert len(first.report["outputs"]) == 1
    assert "f32[" not in second.source


def by_index(cache: Tensor, position: Tensor, key: Tensor) -> None:
    cache.index_copy_(3, position, key[None].expand(3, -1, -1, -1, -1))


def by_slice(cache: Tensor, position: Tensor, key: Tensor) -> None:
    cache[:, :, :, 5:6] = key


def by_layer_and_index(cache: Tensor, position: Tensor, key: Tensor) -> None:
    cache[1][:, :, position] = key


@pytest.mark.parametrize("store", [by_index, by_slice, by_layer_and_index])
def test_cache_is_updated_in_place(ctx: Context, store: Any) -> None:
    def decode(cache: Tensor, position: Tensor, key: Tensor) -> Tensor:
        store(cache, position, key * 2)
        return key.flatten(0, 1) @ cache[1].flatten(0, 1).mT

    inputs = ctx.randn(3, 2, 2, 512, 16), ctx.tensor([5]), ctx.randn(2, 2, 1, 16)
    ctx.agrees(decode, *inputs)
    (program,) = explain(decode)(*inputs).programs
    write, _ = program.kernels
    assert write["grid"] * write["block"] <= 1024, "the kernel covers the whole cache"
    assert program.report["workspace_bytes"] == 0


@pytest.mark.parametrize("size, allow", [(8, []), (65, ["mm"])])
def test_write_waits_for_later_readers(ctx: Context, size: int, allow: list[str]) -> None:
    def fn(a: Tensor, b: Tensor) -> Tensor:
        old = a * 2
        a.add_(b @ b)
        return (a @ b) * old

    ctx.agrees(fn, ctx.randn(size, size) / 4, ctx.randn(size, size) / 4, allow=allow)


def test_swap_of_inputs(ctx: Context) -> None:
    def swap(a: Tensor, b: Tensor) -> Tensor:
        old = a.clone()
        a.copy_(b.t())
        b.copy_(old)
        return a - b

    ctx.agrees(swap, ctx.randn(33, 33), ctx.randn(33, 33))


def test_write_to_overlapping_inputs(ctx: Context) -> None:
    def fn(a: Tensor, b: Tensor) -> Tensor:
        a.mul_(2)
        return a + b

    ours = ctx.randn(20)
    theirs = ours.clone()
    same((ctx.compile(fn)(ours[:12], ours[5:17]), ours), (fn(theirs[:12], theirs[5:17]), theirs))


def test_changing_numbers_are_passed_by_value(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x, scale, shift: x * scale + shift, dynamic=True), ctx.randn(9, 5)
    ctx.agrees(fn, x, 0.25, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        ctx.agrees(fn, x, -7.5, -4)


def test_arithmetic_on_host_scalars_joins_the_gpu_kernel(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("WEFT_SIMULATE", raising=False)
    with FakeTensorMode():
        x, rate = torch.empty(8, device="cuda"), torch.empty((), dtype=torch.float64)
        module = make_fx(lambda x, rate: (aten.mul(x, (1 - rate).sqrt()), rate * 2))(x, rate)
    plan = Plan(module.graph, inference=True)
    (region,) = [step for step in plan.steps if isinstance(step, Region)]
    assert [node.name for node in region.nodes] == ["rsub", "sqrt", "mul"]
    assert "f64[] host" in translate(region, {}, ()).source()
    assert [node.name for node in plan.reasons] == ["mul_1"]


def test_control_flow(ctx: Context) -> None:
    fn = ctx.compile(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1)
    for x in ctx.tensor([1.0, 2.0]), ctx.tensor([1.0, -2.0]):
        same(fn(x), (x * 2).sin() + 1 if x.sum() > 0 else (x * 2).cos() + 1)


def test_unknown_op_that_writes_its_argument(ctx: Context) -> None:
    @torch.library.custom_op("weft_tests::double_", mutates_args=["x"])
    def double_(x: Tensor) -> None:
        x.mul_(2)

    def fn(x: Tensor) -> Tensor:
        old = x.sin()
        double_(x)
        return old + x

    ours = ctx.randn(9)
    theirs = ours.clone()
    same((ctx.compile(fn)(ours), ours), (fn(theirs), theirs))


def test_sizes_that_no_input_shows(ctx: Context) -> None:
    fn = ctx.compile(
        lambda x, n: (x[n:, : x.shape[1] // 2] * 2, torch.arange(n, device=x.device) / x.numel()), dynamic=True
    )
    for shape, n in ((9, 7), 3), ((12, 20), 5):
        ctx.agrees(fn, ctx.randn(*shape), n)


def test_symbolic_positions_from_the_end(ctx: Context) -> None:
    fn = ctx.compile(lambda x, n: (x[:, n:].sin(), x[n].cos(), x[-2:] * 2, F.pad(x, (n, 1))), dynamic=True)
    for shape, n in ((9, 7), -3), ((12, 20), -5), ((6, 8), 4):
        ctx.agrees(fn, ctx.randn(*shape), n)


def test_sizes_that_depend_on_data(ctx: Context) -> None:
    fn = ctx.compile(lambda x: (x[x > 0].exp() * 2, x[x > 0].sum()))
    for x in ctx.randn(30), ctx.tensor([-1.0] * 29 + [2.0]), ctx.tensor([-1.0] * 30):
        ctx.agrees(fn, x, allow=["index", "sym_size", "_assert_scalar"])


def test_unknown_op_with_untrue_strides(ctx: Context) -> None:
    @torch.library.custom_op("weft_tests::column_major", mutates_args=())
    def column_major(x: Tensor) -> Tensor:
        return x.t().contiguous().t()

    column_major.register_fake(torch.empty_like)
    x = ctx.randn(5, 7)
    same(ctx.compile(lambda x: column_major(x + 1) * 2)(x), (x + 1) * 2)


def test_other_complex_ops_stay_with_pytorch(ctx: Context) -> None:
    fn, x = ctx.compile(lambda x: torch.view_as_real(torch.view_as_complex(x * 2).sqrt()) + 1), ctx.randn(6, 2)
    same(fn(x), fn.eager(x))


def test_strict_option_gives_ieee_division(ctx: Context) -> None:
    x, y = ctx.randn(999), ctx.randn(999)
    same(
        torch.compile(lambda x, y: x / y * x + y, backend="weft", options={"strict": True})(x, y),
        x / y * x + y,
        exact=True,
    )


def test_deterministic_mode_orders_scatters(ctx: Context) -> None:
    def fn(x: Tensor, index: Tensor, values: Tensor) -> Any:
        return x.index_put((index,), values), x.index_add(0, index, values)

    inputs = ctx.tensor([0.0, 0.0]), torch.arange(999, device=ctx.device) % 2, ctx.randn(999)
    torch.use_deterministic_algorithms(True)
    try:
        assert [fallback.op for fallback in explain(fn)(*inputs).fallbacks] == ["aten.index_add.default"]
        same(ctx.compile(fn)(*inputs)[0], inputs[2][-2:].flip(0), exact=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_unknown_option_is_refused(ctx: Context) -> None:
    with pytest.raises(RuntimeError, match="no option 'stric'"):
        torch.compile(lambda x: x + 1, backend="weft", options={"stric": True})(ctx.randn(3))


def test_error_names_a_file_with_the_program() -> None:
    source = "func f(x: f32[2]) {\n  return no_such_op(x)\n}\n"
    with pytest.raises(weft.Error, match="no_such_op") as raised:
        runtime.Specialization(source, torch.device("cpu"), Options(), (), (), True).report()
    place = re.match(r"(.*\.weft):2:", str(raised.value))
    assert place
    assert Path(place[1]).read_text() == source
    os.remove(place[1])


def test_cpu_tensors_stay_with_pytorch(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("WEFT_SIMULATE", raising=False)
    report = explain(lambda x: F.layer_norm(x + 1, (4,)))(torch.randn(3, 4))
    assert not report.programs
    assert [fallback.op for fallback in report.fallbacks] == ["aten.add.Tensor", "aten.native_layer_norm.default"]


def test_entry_point_and_import_in_either_order(tmp_path: Path) -> None:
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    target = re.search(r'^weft = "(.*)"$', project, re.MULTILINE)
    assert target
    (info := tmp_path / "weft-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: weft\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nweft = {target[1]}\n")
    script = f"""
import sys, torch
sys.path.append({str(tmp_path)!r})
print(torch.compile(lambda x: x + 1, backend="weft")(torch.ones(1)).item())
import weft.torch
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"WEFT_SIMULATE": "1"}) == b"2.0\n"


def test_weft_may_be_imported_before_torch() -> None:
    subprocess.run([sys.executable, "-c", "import weft.torch; weft.torch.explain"], check=True)
