"""The provider for ONNX Runtime, against ONNX's own tests and against the CPU provider."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx_support import LIBRARY, PROVIDER, device, open_session
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import ROOT, RUN, run

sys.path.append(str(ROOT / "bench/onnx"))
from models import MODELS, largest_error

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="the provider is not built")
INFO = 1
RANDOM = np.random.default_rng(0)


def parse(graph, opset=23, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": {opset}, "com.microsoft": 1]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def agree(model, *feeds, tolerance=1e-5, **options):
    """Each feed is a tuple of the inputs."""
    session = open_session(model, **options)
    reference = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for inputs in feeds:
        feed = {x.name: np.asarray(value) for x, value in zip(model.graph.input, inputs, strict=True)}
        for got, wanted in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
    return session


def logged(capfd, verb):
    return re.findall(f"Weft {verb} ([^\n\x1b]*)", capfd.readouterr().err)


def on_device(array):
    value = ort.OrtValue.ortvalue_from_shape_and_type(
        array.shape, array.dtype.type, "gpu", 0, device().device.vendor_id
    )
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
    return value


def on_host(value):
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(array)])
    return array


def test_a_thousand_node_tests_run_whole_and_none_is_wrong():
    summary = run(sys.executable, ROOT / "tests/onnx_nodes.py").stdout.splitlines()[-1]
    assert int(summary.split()[0]) >= 1000 and summary.endswith(" 0 wrong")


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in MODELS), ("llama", True)])
def test_a_model_of_transformers_runs_whole(name, dynamo, tmp_path, capfd):
    torch.manual_seed(0)
    model, path = MODELS[name](tiny=True), tmp_path / "model.onnx"
    model.export(path, dynamo)
    assert largest_error(model, open_session(path, log_level=INFO), path) < 1e-5
    log = capfd.readouterr().err
    assert "for symbolic sizes" in log and "cannot be symbolic" not in log and "waits to read" not in log


# Sizes


def test_new_batches_and_lengths_share_a_trace_and_its_kernels(capfd, monkeypatch):
    monkeypatch.setenv("WEFT_DEBUG", "1")
    model = parse("""(float[B, S, 8] x) => (float[B, ?, 4] y) <int64[1] rest = {-1}, int64[1] four = {4}> {
        batch = Shape<end = 1>(x)
        shape = Concat<axis = 0>(batch, rest, four)
        halves = Reshape(x, shape)
        y = Softmax(halves) }""")
    agree(model, *((normal(batch, length, 8),) for batch in (4, 5, 6) for length in range(33, 48)), log_level=INFO)
    log = capfd.readouterr().err
    assert log.count("Weft traced") == 3 and 3 <= log.count("weft: onnx ") <= 8


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_trace_serves_only_the_sizes_that_take_its_branches(step):
    model = parse(f"""(float[N] x, float[A] a, float[B] b) => (float[?] y, float[?] z)
        <int64[1] five = {{5}}, int64[1] axis = {{0}}, int64[1] step = {{{step}}}> {{
        length = Shape(a)
        start = Sub(length, five)
        stop = Shape(b)
        y = Slice(x, start, stop, axis, step)
        gap = Sub(stop, length)
        wide = Abs(gap)
        first = Slice(a, axis, axis)
        sum = ReduceSum(first)
        z = Expand(sum, wide) }}""")
    sizes = [(6, 2, 2), (7, 3, 9), (8, 4, 3), (3, 9, 2), (9, 7, 8), (9, 8, 7), (2, 2, 12), (5, 5, 5), (1, 6, 0)]
    agree(model, *(tuple(map(normal, each)) for each in sizes))


def test_an_extent_broadcasts_in_some_runs_only():
    model = parse("""(float[N] x, float[M] y) => (float[?] z) <int64[1] two = {2}, int64[1] end = {1000}> {
        rest = Slice(x, two, end)
        z = Add(rest, y) }""")
    agree(model, *((normal(n), normal(m)) for n, m in [(6, 4), (7, 5), (3, 5), (9, 1), (3, 6), (8, 6)]))


def test_a_shape_may_come_from_computed_elements(capfd):
    model = parse("""(float[N] x, int64[M] counts) => (float[?] y, float[N] doubled) <int64[1] zero = {0}> {
        doubled = Add(x, x)
        most = ReduceMax(counts)
        front = Slice(doubled, zero, most)
        y = Relu(front) }""")
    agree(model, *((normal(20), np.array([1, most])) for most in range(2, 12)), log_level=INFO)
    log = capfd.readouterr().err
    assert "waits to read 'most'" in log and log.count("Weft traced") == 3


def test_the_verbose_log_has_a_program_that_runs(capfd, tmp_path):
    model = parse("(float[N, 4] x) => (float[N, 4] y) { y = Softmax(x) }")
    agree(model, (normal(2, 4),), (normal(3, 4),), log_level=0)
    (tmp_path / "traced.weft").write_text(re.findall(r"^func onnx.*?^\}", capfd.readouterr().err, re.S | re.M)[-1])
    run(RUN, tmp_path / "traced.weft", "--dim=S0=5", "--check")


# Ops in forms that the node tests lack

IMAGES = [(2, 4, 9, 8), (3, 4, 12, 11), (2, 4, 7, 13)]


@pytest.mark.parametrize(
    "node",
    [
        "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, w, b)",
        'y = Conv<group = 2, strides = [2, 2], auto_pad = "SAME_LOWER">(x, w)',
        "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 3, 1], output_padding = [1, 0]>(x, w, b)",
        "v, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 0], ceil_mode = 1>(x) "
        "f = CastLike(i, x) y = Add(v, f)",
        "v, i = MaxPool<kernel_shape = [6, 5], pads = [2, 2, 1, 1]>(x) f = CastLike(i, x) y = Add(v, f)",
        "y = AveragePool<kernel_shape = [6, 5], strides = [2, 3], pads = [2, 2, 1, 1], ceil_mode = 1>(x)",
        "y = Resize(x, , scales)",
        'y = Resize<mode = "cubic", exclude_outside = 1>(x, , scales)',
        'y = Pad<mode = "reflect">(x, pads)',
        't = Einsum<equation = "abij,abkj->abik">(x, x) y = Einsum<equation = "...ij,...kj,...ki->...i">(x, x, t)',
    ],
    ids=range(10),
)
def test_an_op_on_images_of_any_size(node, capfd):
    constants = {"scales": np.float32([1, 1, 1.5, 0.5]), "pads": np.array([0, 0, 2, 0, 0, 0, 1, 3])}
    weights = {"w": normal(4, 2, 3, 3), "b": normal(4)} | constants
    weights = {name: array for name, array in weights.items() if re.search(rf"\b{name}[,)]", node)}
    model = parse(f"(float[N, 4, H, W] x) => (float[] y) {{ {node} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    agree(model, *((normal(*shape),) for shape in IMAGES), tolerance=1e-4, log_level=INFO)
    assert "cannot be symbolic" not in capfd.readouterr().err


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode"), [(22, "nearest"), (22, "linear"), (22, "cubic"), (16, "bilinear")])
def test_grid_sample_at_ties_and_outside_the_image(opset, mode, padding, capfd):
    settings = f'mode = "{mode}", padding_mode = "{padding}"'
    graph = f"""(float[N, 3, H, W] x, float[N, A, B, 2] grid) => (float[N, 3, A, B] y, float[N, 3, A, B] z) {{
        y = GridSample<{settings}>(x, grid)
        z = GridSample<{settings}, align_corners = 1>(x, grid) }}"""
    sizes = [(2, 4, 8), (3, 5, 3), (4, 9, 6)]
    feeds = [(normal(n, 3, h, w), np.round(normal(n, w, h, 2) * 12) / 8) for n, h, w in sizes]
    is_disputed = (mode, padding) == ("cubic", "border")
    agree(parse(graph, opset), *feeds, tolerance=1e-4, log_level=INFO, fallback=is_disputed)
    log = capfd.readouterr().err
    assert "cannot be symbolic" not in log and ("differ on cubic samples" in log) == is_disputed


@pytest.mark.parametrize(
    ("bits", "zeros", "depth"), [(4, None, 64), (4, "packed", 80), (4, "float", 64), (8, "packed", 40)]
)
def test_matmul_n_bits(bits, zeros, depth):
    blocks = -(-depth // 32)
    weights = {
        "w": RANDOM.integers(256, size=(6, blocks, 4 * bits), dtype=np.uint8),
        "s": normal(6, blocks),
        "b": normal(6),
    }
    if zeros:
        packed = RANDOM.integers(256, size=(6, -(-blocks * bits // 8)), dtype=np.uint8)
        weights["z"] = packed if zeros == "packed" else normal(6, blocks) + 8
    inputs = "x, w, s, z, , b" if zeros else "x, w, s, , , b"
    node = f"com.microsoft.MatMulNBits<K = {depth}, N = 6, bits = {bits}, block_size = 32>({inputs})"
    model = parse(f"(float[2, M, {depth}] x) => (float[2, M, 6] y) {{ y = {node} }}", **weights)
    agree(model, (normal(2, 1, depth) / 64,), (normal(2, 3, depth) / 64,), tolerance=1e-4)


def test_the_other_ops_of_microsoft():
    outputs = ", ".join(f"float[2, 3, 8] {name}" for name in "abcdefgh")
    model = parse(
        f"""(float[2, 3, 8] x, float[2, 3, 8] skip) => ({outputs}) {{
        a = com.microsoft.BiasGelu(x, u)
        b = com.microsoft.FastGelu(x, u)
        c = com.microsoft.Gelu(x)
        d = com.microsoft.QuickGelu(x)
        e = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, u, v, w)
        f, mean, scale, g = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, u, v)
        h = SimplifiedLayerNormalization<epsilon = 0.1>(x, u) }}""",
        **{name: normal(8) for name in "uvw"},
    )
    agree(model, (normal(2, 3, 8), normal(2, 3, 8)))


def test_weights_of_four_bits():
    model = parse(
        "(float[2, 5] x) => (float[2, 3] y) { d = DequantizeLinear<axis = 1>(w, s) y = MatMul(x, d) }", s=normal(3)
    )
    values, x = np.arange(-8, 7).reshape(5, 3), normal(2, 5)
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, values.shape, values))
    wanted = x @ (values * numpy_helper.to_array(model.graph.initializer[0]))
    np.testing.assert_allclose(open_session(model).run(None, {"x": x})[0], wanted, atol=1e-4)


def test_a_query_that_sees_no_key_gives_zeros():
    model = parse("(float[1, 1, 2, 4] x, bool[2, 2] mask) => (float[1, 1, 2, 4] y) { y = Attention(x, x, x, mask) }")
    x = normal(1, 1, 2, 4)
    [y] = open_session(model).run(None, {"x": x, "mask": np.array([[False, False], [False, True]])})
    np.testing.assert_array_equal(y[0, 0], [np.zeros(4), x[0, 0, 1]])


def test_bounds_and_axes_in_the_other_forms_that_the_cpu_takes():
    model = parse(
        """(float s, float[1, 3, 1] x) => (int64[?] clipped, int64[?] squeezed) {
        y = Clip(s, low)
        z = Squeeze(x, axes)
        clipped = Shape(y)
        squeezed = Shape(z) }""",
        low=np.float32([0]),
        axes=np.zeros(0, np.int64),
    )
    agree(model, (np.float32(-1), normal(1, 3, 1)))


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_constant_power_differs_from_a_root_at_the_edges(exponent):
    model = parse("(float[6] x) => (float[6] y) { y = Pow(x, e) }", e=np.float32(exponent))
    agree(model, (np.float32([-np.inf, -1, -0.0, 0, 4, np.inf]),))


def test_the_manual_lists_the_table():
    rows = "".join(path.read_text().partition("OpInfo Ops[]")[2] for path in ROOT.glob("onnx-provider/*Ops.cpp"))
    table = (ROOT / "docs/onnx.md").read_text().partition("| Kind | Ops |\n|---|---|\n")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines() for name in row.split("|")[2].split()]
    assert sorted(listed) == sorted(re.findall(r'\{"(?:com\.microsoft\.)?(\w+)",', rows)) != []


# Declining


def test_the_cpu_runs_what_is_declined_and_the_log_says_why(capfd):
    model = parse(
        """(float[1, 1, N, N] x) => (float[1, 1, ?, ?] y) {
        e = Exp(x)
        small = Resize<mode = "linear", antialias = 1>(e, , scales)
        t = Tanh(small)
        det = Det(e)
        s = Mul(t, det)
        top = ReduceMax(e)
        y = Add(s, top) }""",
        scales=np.float32([1, 1, 0.5, 0.5]),
    )
    session = agree(model, *((normal(1, 1, n, n) / 4,) for n in (4, 6, 4, 4, 4)), fallback=True, log_level=INFO)
    assert sorted(logged(capfd, "declined")) == [
        "Det 'det': Weft has no translation of Det",
        "Resize 'small': 'antialias' is 1, and Weft has only 0",
    ]
    assert sum(part.ep_name == PROVIDER for part in session.get_provider_graph_assignment_info()) == 2


def test_the_cpu_and_the_device_share_weights_inputs_and_outputs():
    model = parse(
        """(float[2, 2] x) => (float[2, 2] product, float[2, 2] y, float[2, 2] z) {
        product = MatMul(x, w)
        flipped = ReverseSequence(product, lengths)
        own = ReverseSequence(x, lengths)
        y = Add(flipped, own)
        z = Gather(y, lengths) }""",
        w=normal(2, 2),
        lengths=np.array([1, 1]),
    )
    agree(model, (normal(2, 2),), fallback=True)


@pytest.mark.parametrize("opset", [17, 19])
def test_an_average_past_the_edge_is_the_cpus_in_each_opset(opset):
    pool = "AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>"
    model = parse(f"(float[1, 1, 5, 5] x) => (float[1, 1, 3, 3] y) {{ y = {pool}(x) }}", opset=opset)
    agree(model, (normal(1, 1, 5, 5),), fallback=opset < 19)


def test_an_old_opset_is_declined(capfd):
    model = parse("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", opset=12)
    agree(model, (normal(2, 3, 4),), fallback=True, log_level=INFO)
    assert logged(capfd, "declined") == ["Softmax 'y': the model's opset is 12, and Weft starts at 13"]


def test_branches_and_expanded_functions_work_beside_claimed_nodes(tmp_path):
    model = parse("""(float[2, 3] x, int64[2] labels, bool c) => (float y) {
        e = Exp(x)
        b = If<then_branch = t () => (float[2, 3] r) { r = Add(e, x) },
               else_branch = f () => (float[2, 3] s) { s = Mul(e, x) }>(c)
        y = SoftmaxCrossEntropyLoss(b, labels) }""")
    feeds = [(normal(2, 3), np.array([0, 2]), c) for c in (True, False)]
    wanted = agree(model, *feeds, fallback=True).run(
        None, feed := dict(zip(("x", "labels", "c"), map(np.asarray, feeds[0])))
    )
    onnx.save(model, tmp_path / "model.onnx")
    np.testing.assert_allclose(open_session(tmp_path / "model.onnx", fallback=True).run(None, feed), wanted, rtol=1e-5)


# Runs


def test_a_growing_cache_stays_on_the_device():
    model = parse("(float[P, 2] past, float[1, 2] x) => (float[Q, 2] present) { present = Concat<axis = 0>(past, x) }")
    session, rows = open_session(model), normal(7, 2)
    cache = on_device(rows[:1])
    for step in range(1, 7):
        binding = session.io_binding()
        binding.bind_ortvalue_input("past", cache)
        binding.bind_cpu_input("x", rows[step : step + 1])
        binding.bind_ortvalue_output("present", cache := on_device(np.zeros((step + 1, 2), np.float32)))
        session.run_with_iobinding(binding)
    assert cache.device_name() != "cpu"
    np.testing.assert_array_equal(on_host(cache), rows)


def test_an_output_may_overwrite_an_input_that_others_read():
    model = parse("""(float[N] x, int64[1] n) => (float[N] y, float[?] z) <int64[1] zero = {0}> {
        y = CumSum<reverse = 1>(x, zero)
        count = Pow(n, n)
        z = Slice(x, zero, count) }""")
    session, x = open_session(model), normal(9)
    binding, shared = session.io_binding(), on_device(x)
    binding.bind_ortvalue_input("x", shared)
    binding.bind_cpu_input("n", np.array([2]))
    binding.bind_output("z")
    binding.bind_ortvalue_output("y", shared)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), x[:4])
    np.testing.assert_allclose(on_host(shared), np.cumsum(x[::-1])[::-1], atol=1e-5)


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_a_repeated_run_is_replayed_with_its_new_inputs(graphs, capfd):
    model = parse("(float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w) y = Softmax<axis = 0>(h) }", w=normal(8, 8))
    agree(model, *((normal(n, 8),) for n in (3, 3, 3, 3, 3, 3, 3, 5, 3)), log_level=INFO, cuda_graphs=graphs)
    assert bool(logged(capfd, "captured")) == (graphs == "1")


def test_errors_are_statuses_and_the_session_lives_on():
    model = parse(
        "(int64[N] i, float[M] x) => (float[?] y) { g = Gather(w, i) y = Add(g, x) }", w=np.float32([1, 2, 3])
    )
    session = open_session(model)
    for _ in range(4):  # Later rounds replay a CUDA graph.
        with pytest.raises(InvalidArgument, match=r"Add 'y'.*shapes \[2\] and \[3\] do not broadcast"):
            session.run(None, {"i": np.array([0, 1]), "x": normal(3)})
        with pytest.raises(InvalidArgument, match="out of range"):
            session.run(None, {"i": np.array([0, 3]), "x": normal(2)})
        assert session.run(None, {"i": np.array([0, -1]), "x": np.float32([1, 1])})[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("options", "message"), [({"fast": "1"}, "unknown option 'fast'"), ({"strict": "2"}, "0 or 1")]
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(Exception, match=message):
        open_session(parse("(float[2] x) => (float[2] y) { y = Exp(x) }"), **options)


def test_running_out_of_memory_is_an_error():
    with pytest.raises(Exception, match="cannot allocate"):
        ort.OrtValue.ortvalue_from_shape_and_type([2**50], np.float32, "gpu", 0, device().device.vendor_id)
    assert on_host(on_device(np.float32([7]))).tolist() == [7]


def test_threads_share_several_sessions():
    weights = [normal(8, 4) for _ in range(2)]
    sessions = [open_session(parse("(int64[N] i) => (float[N, 4] y) { y = Gather(w, i) }", w=w)) for w in weights]

    def work(thread):
        for step in range(40):
            rows, which = (np.arange(2 + (thread + step) % 3) + thread + step) % 8, step % 2
            if thread == 0:
                with pytest.raises(InvalidArgument):
                    sessions[which].run(None, {"i": rows + 8})
            else:
                np.testing.assert_array_equal(sessions[which].run(None, {"i": rows})[0], weights[which][rows])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
