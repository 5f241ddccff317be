"""Reductions across blocks give the same bits however the blocks are timed."""

import pytest
import torch
import weft.torch  # noqa: F401 (registers the backend)

ACROSS_BLOCKS = {
    "whole": ((1 << 22,), lambda x: x.sum()),
    "columns": ((65536, 768), lambda x: x.sum(0)),
    "moments": ((1 << 16, 64), lambda x: x.var(0)),
    "cluster": ((8, 131072), lambda x: x.softmax(-1)[:, ::4096].contiguous()),
    "rows_and_columns": ((4096, 1024), lambda x: (x - x.mean(1, keepdim=True)).square().sum(0)),
    "odd_rows_and_columns": ((64, 20001), lambda x: (x - x.mean(1, keepdim=True)).square().sum(0)),
    "whole_in_tiles": ((2, 2048, 2048), lambda x: (x[0] - x[1].t()).square().sum()),
    "turned_rows": ((2, 256 * 16384), lambda x: (x[0].view(256, -1) - x[1].view(-1, 256).t()).square().sum(1)),
    "scan": ((1 << 20,), lambda x: x.cumsum(0)[::4096].contiguous()),
}
CASES = [pytest.param(*case, id=name) for name, case in ACROSS_BLOCKS.items()] + [
    pytest.param(shape, ACROSS_BLOCKS[name][1], id=f"{name}_in_clusters_of_16", marks=pytest.mark.cluster_of_16)
    for name, shape in [("columns", (8192, 768)), ("odd_rows_and_columns", (64, 40001))]
]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("shape", "function"), CASES)
def test_same_bits_on_two_busy_cuda_streams(shape, function, pytestconfig):
    torch.compiler.reset()
    compiled, x = torch.compile(function, backend="weft"), torch.randn(shape, device="cuda")
    first, streams, results = compiled(x), [torch.cuda.Stream() for _ in range(2)], []
    torch.testing.assert_close(first, function(x), rtol=1e-3, atol=1e-2)
    torch.cuda.synchronize()
    # A sanitizer runs one kernel at a time, and slowly.
    for turn in range(2 if pytestconfig.getoption("--sanitized", False) else 2000):
        with torch.cuda.stream(streams[turn % 2]):
            if turn % 200 < 2:
                torch.cuda._sleep(20_000_000)  # lets the queues fill, so that the streams overlap
            results.append(compiled(x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, first) for result in results)
