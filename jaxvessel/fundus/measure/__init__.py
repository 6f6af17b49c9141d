"""Measurements of the retinal vessels: calibre, AVR, tortuosity, branching and image quality."""

from importlib import import_module
from typing import Any

# Names load on first use, so that listing columns starts no Numba and measuring masks no JAX.
_HOMES = {
    "Measurer": "photograph",
    "Measurement": "photograph",
    "measure_masks": "masks",
    "measure_archive": "task",
    "read_av": "masks",
    "knudtson": "calibre",
    "tortuosity": "shape",
    "COLUMNS": "columns",
    "MASK_COLUMNS": "columns",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
