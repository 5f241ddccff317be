"""The ATen ops that Weft computes, by family."""

from weft._torch.ops import indexing, networks, pointwise, reductions, shapes

__all__ = ["indexing", "networks", "pointwise", "reductions", "shapes"]
