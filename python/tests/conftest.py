"""Each test that takes `ctx` runs on the simulator, and on a GPU if there is one."""

import pytest
import torch
import weft.torch  # noqa: F401 (registers the backend)
from harness import Context


@pytest.fixture(params=["cpu", "cuda"])
def ctx(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Context:
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("WEFT_SIMULATE", str(int(request.param == "cpu")))
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 64)
    torch.compiler.reset()
    torch.manual_seed(0)
    return Context(request.param)
