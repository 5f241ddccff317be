"""Each test that takes `ctx` runs on the simulator, and on a GPU if there is one."""

from pathlib import Path

import pytest
import torch
import weft.torch  # noqa: F401 (registers the backend)
from harness import Context


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", default="0/1", help="I/N runs every N-th test from the I-th on")
    parser.addoption("--sanitized", action="store_true", help="says that compute-sanitizer runs the tests")


@pytest.hookimpl(trylast=True)  # after -k has chosen
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = map(int, config.getoption("--shard", "0/1").split("/"))
    items[:] = items[index::count]


@pytest.fixture(params=["cpu", "cuda"])
def ctx(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Context:
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("WEFT_SIMULATE", str(int(request.param == "cpu")))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "graphs"))  # or a test would not trace
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 64)
    torch.compiler.reset()
    torch.manual_seed(0)
    return Context(request.param)
