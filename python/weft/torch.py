"""Importing this module makes `torch.compile(backend="weft")` available."""

from torch._dynamo import list_backends as _list_backends
from torch._dynamo import register_backend as _register_backend

from weft._torch.backend import backend
from weft._torch.explain import Explanation, explain

__all__ = ["Explanation", "backend", "explain"]

if "weft" not in _list_backends():  # An installed package has an entry point.
    _register_backend(backend, name="weft")
