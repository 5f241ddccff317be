"""The ATen ops that Weft computes, by family."""

from weft._torch.ops import indexing, networks, pointwise, pooling, reductions, shapes

__all__ = ["indexing", "networks", "pointwise", "pooling", "reductions", "shapes"]
