"""Runs the node tests of the onnx package on the provider, on all cores.

    python tests/onnx_nodes.py [REGEX]

It prints a line for each test that does not run whole, and fails if one is wrong.
"""

import collections
import ctypes
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx_support import PROVIDER, open_session

CASES = Path(onnx.__file__).parent / "backend/test/data/node"


def raise_opset(model):
    """A test has the opset in which its op last changed. Opset 13 says the same, if it has the same ops."""
    for opset in model.opset_import:
        if not opset.domain and opset.version < 13:
            schemas = (onnx.defs.get_schema(node.op_type, 13) for node in model.graph.node)
            if all(schema.since_version <= opset.version and not schema.deprecated for schema in schemas):
                opset.version = 13


def to_value(tensor):
    """NumPy's own types do not cover ONNX's, so this goes by the bytes."""
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(tensor.dims), tensor.data_type)
    raw = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    assert len(raw) == value.tensor_size_in_bytes()
    ctypes.memmove(value.data_ptr(), raw, len(raw))
    return value


def to_array(value):
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw))


def compare(session, model, folder):
    """With the tolerances of ONNX's own runner. Integers must be equal."""
    for data in sorted(folder.glob("test_data_set_*")):
        feed = {x.name: to_value(onnx.load_tensor(data / f"input_{i}.pb")) for i, x in enumerate(model.graph.input)}
        for i, value in enumerate(session.run_with_ort_values(None, feed)):
            got, wanted = to_array(value), numpy_helper.to_array(onnx.load_tensor(data / f"output_{i}.pb"))
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{got.dtype}{got.shape}"
            if "float" in wanted.dtype.name:
                rtol = 2**-6 if wanted.dtype.name == "bfloat16" else 1e-3
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=rtol, atol=1e-7)
            else:
                np.testing.assert_array_equal(got, wanted)


def has_only_tensors(model):
    kinds = [x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)]
    return onnx.TensorProto.UNDEFINED not in kinds and onnx.TensorProto.STRING not in kinds


def error_of(action):
    try:
        action()
    except Exception as error:
        return " ".join(str(error).split())[:600] or type(error).__name__
    return None


def judge(folder):
    """Gives "whole", "partial" if the CPU has run some nodes, "declined", or "wrong"; and why."""
    model = onnx.load(folder / "model.onnx")
    raise_opset(model)

    def on_cpu():
        compare(ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]), model, folder)

    if not has_only_tensors(model):
        return "declined", "strings, sequences or optionals"
    try:
        session, outcome = open_session(model), "whole"
    except Exception:
        try:
            session, outcome = open_session(model, fallback=True), "partial"
        except Exception as error:
            return "declined" if error_of(on_cpu) else "wrong", str(error)[:300]
    if not any(part.ep_name == PROVIDER for part in session.get_provider_graph_assignment_info()):
        return "declined", "no node is Weft's"
    if not (error := error_of(lambda: compare(session, model, folder))):
        return outcome, ""
    return "declined" if outcome == "partial" and error_of(on_cpu) else "wrong", error


def main(pattern=""):
    folders = sorted(folder for folder in CASES.iterdir() if re.search(pattern, folder.name))
    counts = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, context, ort.set_default_logger_severity, (4,)) as pool:
        for folder, (outcome, reason) in zip(folders, pool.map(judge, folders, chunksize=8)):
            counts[outcome] += 1
            if outcome != "whole":
                print(f"{outcome}: {folder.name}: {reason}", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("whole", "partial", "declined", "wrong")))
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
