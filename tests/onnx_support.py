"""Opens sessions of ONNX Runtime on the provider of a build: on a GPU if there is one, else on the simulator."""

import functools
import os

import onnxruntime as ort
from support import BUILD

PROVIDER = "WeftExecutionProvider"
LIBRARY = BUILD / "lib/libWeftONNX.so"


@functools.cache
def device():
    given = os.environ.get("WEFT_SIMULATE", "0")
    for simulate in given, "1":
        os.environ["WEFT_SIMULATE"] = simulate
        ort.register_execution_provider_library("weft", str(LIBRARY))
        os.environ["WEFT_SIMULATE"] = given
        if found := [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]:
            return found[0]
        ort.unregister_execution_provider_library("weft")
    raise AssertionError("the provider has no simulator")


def open_session(model, *, fallback=False, log_level=4, **options):
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = log_level
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.add_provider_for_devices([device()], options)
    source = model if isinstance(model, os.PathLike) else model.SerializeToString()
    return ort.InferenceSession(source, settings, enable_fallback=False)
