"""The mode and the options that `torch.compile` passes on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch._inductor import config, list_mode_options, list_options

_OWN = "strict", "batch_invariant"


@dataclasses.dataclass(frozen=True)
class Options:
    strict: bool = False
    batch_invariant: bool = False
    fallback_random: bool = False
    cuda_graphs: bool = False


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    """Accepts Inductor's options too. Those that only tune its kernels have no effect."""
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    for name in given:
        if name not in _OWN and name not in list_options():
            raise ValueError(f"Weft has no option {name!r}; it takes {', '.join(map(repr, _OWN))} and Inductor's")
    given |= list_mode_options(mode or "default")
    return Options(
        strict=bool(given.get("strict")),
        batch_invariant=bool(given.get("batch_invariant")),
        fallback_random=bool(given.get("fallback_random", config.fallback_random)),
        cuda_graphs=bool(given.get("triton.cudagraphs", config.triton.cudagraphs)),
    )
