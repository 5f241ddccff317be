"""The ATen ops that Weft computes, by family."""

from weft._torch.ops import (
    average_pooling,
    indexing,
    max_pooling,
    networks,
    pointwise,
    reductions,
    shapes,
    sorting,
    special,
)

__all__ = [
    "average_pooling",
    "indexing",
    "max_pooling",
    "networks",
    "pointwise",
    "reductions",
    "shapes",
    "sorting",
    "special",
]
