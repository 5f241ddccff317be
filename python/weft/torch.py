"""Importing this module makes `torch.compile(backend="weft")` available."""

from torch._dynamo.backends import registry as _registry

from weft._torch.backend import backend
from weft._torch.explain import Explanation, explain

__all__ = ["Explanation", "backend", "explain"]

if "weft" not in _registry._COMPILER_FNS:  # PyTorch may have loaded the entry point already
    _registry.register_backend(backend, name="weft")
