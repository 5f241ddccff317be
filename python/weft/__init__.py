"""Weft, a tensor JIT for NVIDIA GPUs. `weft.torch` is its backend for `torch.compile`."""

from weft._native import version as __version__

__all__ = ["Error", "__version__"]


class Error(RuntimeError):
    """Weft could not compile or run a program."""
