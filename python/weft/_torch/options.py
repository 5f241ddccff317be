"""The options that `torch.compile` passes on."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Options:
    """Each is also an option of the programs."""

    strict: bool = False
    batch_invariant: bool = False


def parse_options(given: Mapping[str, Any] | None) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    for name in given or ():
        if name not in names:
            raise ValueError(f"Weft has no option {name!r}; its options are {' and '.join(map(repr, names))}")
    return Options(**{name: bool(value) for name, value in (given or {}).items()})
