"""Weft, a tensor JIT for NVIDIA GPUs. `weft.torch` is its backend for `torch.compile`."""

# PyTorch may need a newer libstdc++ than the system's, which the extension would load.
from torch import Tensor as _Tensor  # noqa: F401

from weft._native import version as __version__

__all__ = ["Error", "__version__"]


class Error(RuntimeError):
    """Weft could not compile or run a program."""
