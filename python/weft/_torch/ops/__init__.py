"""The ATen ops that Weft computes, by family."""

from weft._torch.ops import (
    average_pooling,
    complexes,
    indexing,
    max_pooling,
    networks,
    pointwise,
    products,
    reductions,
    resampling,
    shapes,
    sorting,
    special,
)

__all__ = [
    "average_pooling",
    "complexes",
    "indexing",
    "max_pooling",
    "networks",
    "pointwise",
    "products",
    "reductions",
    "resampling",
    "shapes",
    "sorting",
    "special",
]
